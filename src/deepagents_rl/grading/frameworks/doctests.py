"""Running each doctest as the reference fix has it, wherever its text is kept and whatever the patch made of that."""

import json
import os
from typing import Any

from .project import Project
from .rewriting import compile_observed

EXPECTED = "doctests.json"
"""Planted beside the keys: for each test, the `doctest` records of the trusted run."""


class Doctests:
    """Notes `doctest` records: the examples that a test ran."""

    def __init__(self, project: Project, note: Any, folder: str) -> None:
        self._project, self._note = project, note
        with open(os.path.join(folder, EXPECTED)) as file:
            self._expected = json.load(file)
        self._test, self._due = "", []  # type: str, Any

    def start_test(self, test: str) -> None:
        self._test, self._due = test, [json.loads(record) for record in self._expected.get(test, ())]

    @property
    def all_ran(self) -> bool:
        """A test that runs a module's doctests would pass if they were deleted."""
        return not self._due

    def adapt(self, doctest: Any) -> None:
        usual = doctest.DocTestRunner.run

        def run(runner: Any, test: Any, *arguments: Any, **options: Any) -> Any:
            if self._test and self._project.path(test.filename):
                self._restore(test, doctest.Example)
            return usual(runner, test, *arguments, **options)

        def compile_example(source: str, file: str, mode: str, flags: int, _: bool) -> Any:
            return compile_observed(source, file, file, mode, flags)

        doctest.DocTestRunner.run, doctest.compile = run, compile_example

    def _restore(self, test: Any, make_example: Any) -> None:
        due = next((record for record in self._due if record[0] == test.name), None)
        if due:
            self._due.remove(due)
            test.examples = [make_example(*fields[:-1], options=dict(fields[-1])) for fields in due[1]]
        examples = [
            [one.source, one.want, one.exc_msg, one.lineno, one.indent, list(one.options.items())]
            for one in test.examples
        ]
        if examples:
            self._note("doctest", self._test, json.dumps([test.name, examples]))
