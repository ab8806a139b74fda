"""Trying one bug against the tests, to see whether it makes a sound task."""

import datetime
import json
import re
import threading
from collections import defaultdict
from typing import Literal

from deepagents_rl.authoring.checking import RUNS
from deepagents_rl.authoring.planted.bugs import PlantedBug
from deepagents_rl.authoring.planted.hiding import CopyFinder, hide_tests
from deepagents_rl.authoring.planted.probing import ProbedTest, probe
from deepagents_rl.authoring.planted.survey import SurveyedProject
from deepagents_rl.errors import DarlError
from deepagents_rl.grading.patch_grader import PatchGrader
from deepagents_rl.grading.results import TestOutcome, TestRun
from deepagents_rl.records import Record, Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.textfiles import write_atomically

Rejection = Literal[
    "undetected", "hang", "import failure", "flaky", "fix visible", "test cannot be hidden", "duplicate"
]

_HANG_AFTER_S = 10
_HANG_FACTOR = 3


class FailedTest(Record):
    """A test that the bug breaks."""

    test: str
    error: str
    source: str


class DraftTask(Record):
    """A task that lacks only its statement."""

    task: Task
    failures: tuple[FailedTest, ...]


class _Trial(Record):
    result: DraftTask | Rejection


class Trials:
    """Tries bugs against a project's tests, from several threads. Each result is kept in the project's notes."""

    def __init__(self, project: SurveyedProject, sandbox: Sandbox, grader: PatchGrader) -> None:
        self._project, self._sandbox, self._grader = project, sandbox, grader
        self._copies = CopyFinder(project.tree)
        self._passing = {test.id for test in project.suite.tests if test.passed and not _names_the_time(test.id)}
        self._baselines: dict[str, frozenset[str]] = {}
        self._baseline_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def verify(self) -> None:
        """Fail now, rather than drop every bug, if the grader cannot run a part of the suite by itself."""
        note = self._project.notes / "verified"
        if note.is_file():
            return None
        one_of_each_file = {test.file: number for number, test in enumerate(self._project.suite.tests) if test.passed}
        commands = [self._project.command_for([frozenset([number])]) for number in one_of_each_file.values()]
        for command, _ in sorted(commands, key=lambda pair: pair[1])[:3]:
            run = self._grader.run_tests(self._project.template.replace(test_cmd=command), "")
            if run.finished and any(run.outcomes.get(test) is TestOutcome.PASSED for test in self._passing):
                return note.touch()
        raise DarlError(
            f"The whole suite runs, but no test passes with `{command}`. Give a --test-cmd that starts in the "
            f"project's root and ends in pytest's arguments. The output ends:\n{run.output.strip()[-2000:]}"
        )

    def run(self, bug: PlantedBug) -> DraftTask | Rejection:
        note = self._project.notes / f"trial-{bug.key}.json"
        if note.is_file():
            return _Trial.model_validate(json.loads(note.read_text())).result
        result = self._try(bug)
        write_atomically(note, _Trial(result=result).to_json())
        return result

    def _try(self, bug: PlantedBug) -> DraftTask | Rejection:
        if self._copies.give_away(bug):
            return "fix visible"
        command, seconds = self._project.command_for(bug.tests)
        timeout_s = _HANG_AFTER_S + _HANG_FACTOR * seconds
        clean = self._project.template.replace(test_cmd=command)
        plant, fix = bug.file.patches(bug.edits)

        report, timed_out, _ = probe(self._sandbox, clean.replace(setup_patch=clean.setup_patch + plant), timeout_s)
        if timed_out:
            return "hang"
        if report is None or report.uncollected or not report.tests:
            return "import failure"
        failed = [test for test in report.tests if test.error and test.id in self._passing]
        if not failed:
            return "undetected"
        # The fix gives back the clean tree, so the runs on that tree serve every bug with this command.
        reliable = self._baseline(clean)
        failed = [test for test in failed if test.id in reliable]
        if not failed:
            return "flaky"
        hidden = hide_tests(self._project.tree, failed)
        if hidden is None or any(test.defined_in == bug.file.path for test in failed):
            return "test cannot be hidden"

        task = clean.replace(
            setup_patch=clean.setup_patch + plant + hidden.removal,
            patch=fix,
            test_patch=hidden.test_patch,
            fail_to_pass=tuple(test.id for test in failed),
            pass_to_pass=tuple(test.id for test in report.tests if test.passed and test.id in reliable),
        )
        again = self._grader.run_tests(task, "", 2 * timeout_s)
        if again.timed_out:
            return "hang"
        if not _agrees(again, task):
            return "flaky"
        return DraftTask(task=task, failures=tuple(_failure(test, hidden.sources[test.id]) for test in failed))

    def _baseline(self, clean: Task) -> frozenset[str]:
        """The tests that pass every time that the grader runs this command without a bug."""
        command = clean.test_cmd or ""
        with self._baseline_locks[command]:
            if command not in self._baselines:
                runs = [self._grader.run_tests(clean, "") for _ in range(RUNS)]
                self._baselines[command] = frozenset(
                    test for test in self._passing if all(run.outcomes.get(test) is TestOutcome.PASSED for run in runs)
                )
            return self._baselines[command]


def _agrees(run: TestRun, task: Task) -> bool:
    fail = all(run.outcome(test) in (TestOutcome.FAILED, TestOutcome.ERROR) for test in task.fail_to_pass)
    return run.finished and fail and all(run.outcome(test) is TestOutcome.PASSED for test in task.pass_to_pass)


def _names_the_time(test_id: str) -> bool:
    """A test that is parametrised by the clock has another id by the time that the task is used."""
    return bool(re.search(rf"{datetime.date.today().year}|\d\d:\d\d", test_id.partition("[")[2]))


def _failure(test: ProbedTest, source: str) -> FailedTest:
    return FailedTest(test=test.id, error=re.sub(r"0x[0-9a-f]{6,}", "0x...", test.error), source=source)
