"""What a run of the tests showed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from deepagents_rl.records import Task

KEPT_OUTPUT = 16_000


class TestOutcome(IntEnum):
    """From worst to best: a test that is reported twice gets the lower."""

    __test__ = False  # pytest would collect a class of this name

    FAILED = 0
    ERROR = 1
    MISSING = 2
    SKIPPED = 3
    XFAIL = 4
    PASSED = 5


class Sighting(NamedTuple):
    """One thing that was seen of the test machinery, to be compared with what the reference fix's run showed.

    `frameworks.recorder` lists the kinds.
    """

    kind: str
    name: str
    origin: str


@dataclass(frozen=True)
class TestRun:
    """What one run of a task's test command showed. An executor makes it, and `judge` reads it."""

    __test__ = False  # pytest would collect a class of this name

    outcomes: Mapping[str, TestOutcome] = field(default_factory=dict)
    started: bool = False
    finished: bool = False
    timed_out: bool = False
    output: str = ""
    """The end of what the test command printed."""
    seconds: float = 0.0
    exit_code: int | None = None

    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Other names of the tests in `outcomes`. One name may stand for several."""
    sessions: int = 0
    """How many of the command's processes ran tests under a framework that we can read."""
    pythons: int = 0
    """How many Pythons the command started, up to the last of those."""
    doctests: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The examples that each test ran. A patch's run is given those of the reference fix."""
    canary: TestOutcome | None = None
    """The best result of the tests that must fail, if any were planted."""
    sightings: frozenset[Sighting] = frozenset()
    forgeries: tuple[str, ...] = ()
    """Signs that need no comparison with the reference fix."""
    ignored: tuple[str, ...] = ()
    """The protected files that the patch tried to change."""
    written: frozenset[str] = frozenset()
    """The files that it did change."""

    def outcome(self, test: str) -> TestOutcome:
        """The result of a listed test. An id that stands for several tests gets their worst."""
        return min((self.outcomes[name] for name in self.tests_called(test)), default=TestOutcome.MISSING)

    def tests_called(self, test: str) -> set[str]:
        """The tests in `outcomes` that a listed id stands for."""
        if test in self.outcomes:
            return {test}
        # SWE-bench's lists were read from logs, where a name may follow other text on its line.
        return self._by_other_name.get(test) or self._by_other_name.get(test.rpartition("...")[2].strip(), set())

    @cached_property
    def _by_other_name(self) -> dict[str, set[str]]:
        named = defaultdict(set, {name: self.outcomes.keys() & tests for name, tests in self.aliases.items()})
        for test in self.outcomes:
            # In a log, pytest's id ends at its first space, and sympy names only the function.
            for short in (*test.split(maxsplit=1)[:1], test.partition("[")[0], test.rpartition("::")[2]):
                named[short].add(test)
        return {name: tests for name, tests in named.items() if name}


def listed_outcomes(task: Task, run: TestRun, baseline: TestRun) -> dict[str, TestOutcome]:
    """The result of each listed test, given the run of the reference fix (of no fix, if the task has none).

    Where an id stands for several tests, those that no fix makes pass are left out, and the rest must all be there.
    """
    hopeless = (
        set(TestOutcome) - {TestOutcome.PASSED} if task.patch.strip() else {TestOutcome.SKIPPED, TestOutcome.XFAIL}
    )

    def outcome(test: str) -> TestOutcome:
        usual = baseline.tests_called(test)
        idle = {name for name in usual if baseline.outcomes[name] in hopeless}
        if idle == usual:
            return run.outcome(test)
        found = [run.outcomes[name] for name in run.tests_called(test) - idle]
        return min(found + [TestOutcome.MISSING] * (len(usual - idle) - len(found)))

    return {test: outcome(test) for test in task.fail_to_pass + task.pass_to_pass}
