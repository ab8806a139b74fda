"""sympy's `bin/test`. It executes each test file itself, and tells a reporter object what happens."""

import os
from functools import partial
from typing import Any

from .recorder import Recorder
from .rewriting import compile_observed

TITLE = "sympy's bin/test"
COMMAND = "bin/test"
USAGE = "python bin/test FILE -k NAME"

_OUTCOMES = {
    "test_pass": "PASSED",
    "test_fail": "FAILED",
    "test_exception": "ERROR",
    "test_skip": "SKIPPED",
    "test_xfail": "XFAIL",
    "test_xpass": "XFAIL",
}


def adapt(module: Any, recorder: Recorder) -> None:
    if not hasattr(module, "SymPyTests") or module.SymPyTests.__module__ != module.__name__:
        return  # the old name of the module, which forwards to the new one
    # With no seed, it runs the tests in a second Python, after this one has run the patched code.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    usual = module.SymPyTests.test

    def test(runner: Any, *arguments: Any, **options: Any) -> Any:
        run = partial(usual, runner, *arguments, **options)
        return run() if recorder.in_session else _Session(module, runner, recorder).run(run)

    module.SymPyTests.test = test
    recorder.machinery.watch(module)


HOOKS = {"sympy.testing.runtests": adapt, "sympy.utilities.runtests": adapt}


class _Session:
    def __init__(self, module: Any, runner: Any, recorder: Recorder) -> None:
        self._module, self._runner, self._recorder = module, runner, recorder
        self._file = self._test = ""
        self._function = None  # type: Any
        self._scopes = {}  # type: Any
        self._passed = None  # type: Any
        self._canaries = None  # type: Any

    def run(self, run_tests: Any) -> Any:
        recorder, reporter, name = self._recorder, self._runner._reporter, self._module.__name__
        recorder.begin((name, name + ".SymPyTests", name + ".PyTestReporter"))
        self._module.compile = self._compile
        for method in ("entering_filename", "entering_test", "leaving_filename", *_OUTCOMES):
            setattr(reporter, method, partial(self._on_event, method, getattr(reporter, method)))
        passed = run_tests()
        if self._passed:
            self._canaries = []
            self._runner.test_file(self._passed[0])
            recorder.canary(self._canaries)
        del self._module.compile
        recorder.machinery.survey(list(self._scopes.values()))
        recorder.end()
        return passed

    def _compile(self, source: Any, file: str, mode: str, **_: Any) -> Any:
        self._file, self._test = file, self._recorder.project.path(file)  # an error is the file's until a test starts
        if self._canaries is not None:
            source = "def {}():\n    assert 1 == 2\n".format(self._passed[1])
        return compile_observed(source, file, self._test, mode)

    def _on_event(self, method: str, usual: Any, *details: Any, **options: Any) -> Any:
        outcome = _OUTCOMES.get(method)
        if self._canaries is not None:
            self._canaries += [outcome] if outcome else []
            return None
        if method == "entering_test":
            self._enter(details[0])
        elif outcome:
            self._recorder.outcome(self._test, outcome)
        if outcome == "PASSED" and self._function.__name__.startswith("test_"):
            self._passed = self._file, self._function.__name__
        return usual(*details, **options)

    def _enter(self, function: Any) -> None:
        self._function, self._test = function, self._recorder.project.path(self._file) + "::" + function.__name__
        if self._file not in self._scopes and function.__globals__.get("__file__") == self._file:
            self._scopes[self._file] = function.__globals__
            self._recorder.observe([function.__globals__])
            self._recorder.machinery.survey([function.__globals__])
        self._recorder.start_test(self._test)
        self._recorder.machinery.note_body(self._test, function)
