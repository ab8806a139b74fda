"""What a run of the tests showed, and the verdict that follows from it. All pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from deepagents_rl.grading.frameworks import FRAMEWORKS
from deepagents_rl.records import Status, Task, Verdict

NAMED_IN_VERDICT = 10
KEPT_OUTPUT = 16_000


class Outcome(IntEnum):
    """From worst to best: a test that is reported twice gets the lower."""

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
    """What one run of a task's test command showed. A backend makes it, and `judge` reads it."""

    __test__ = False  # pytest would collect a class of this name

    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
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
    canary: Outcome | None = None
    """The best result of the tests that must fail, if any were planted."""
    sightings: frozenset[Sighting] = frozenset()
    forgeries: tuple[str, ...] = ()
    """Signs that need no comparison with the reference fix."""
    ignored: tuple[str, ...] = ()
    """The protected files that the patch tried to change."""
    written: frozenset[str] = frozenset()
    """The files that it did change."""

    def outcome(self, test: str) -> Outcome:
        """The result of a listed test. An id that stands for several tests gets their worst."""
        return min((self.outcomes[name] for name in self.tests_called(test)), default=Outcome.MISSING)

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


def listed_outcomes(task: Task, run: TestRun, baseline: TestRun) -> dict[str, Outcome]:
    """The result of each listed test, given the run of the reference fix (of no fix, if the task has none).

    Where an id stands for several tests, those that no fix makes pass are left out, and the rest must all be there.
    """
    hopeless = set(Outcome) - {Outcome.PASSED} if task.patch.strip() else {Outcome.SKIPPED, Outcome.XFAIL}

    def outcome(test: str) -> Outcome:
        usual = baseline.tests_called(test)
        idle = {name for name in usual if baseline.outcomes[name] in hopeless}
        if idle == usual:
            return run.outcome(test)
        found = [run.outcomes[name] for name in run.tests_called(test) - idle]
        return min(found + [Outcome.MISSING] * (len(usual - idle) - len(found)))

    return {test: outcome(test) for test in task.fail_to_pass + task.pass_to_pass}


def why_unfinished(run: TestRun) -> str:
    """For a run of a task's own code that did not reach its end."""
    if run.sessions:
        return f"the tests did not run to their end ({_last_words(run)})"
    *others, last = (framework.TITLE for framework in FRAMEWORKS)
    return (
        f"the command ran no tests under {', '.join(others)} or {last}, "
        f"and the grader can read no other test runner ({_last_words(run)})"
    )


def reference_problem(task: Task, run: TestRun) -> str | None:
    """Why this run of the reference fix shows that patches cannot be judged, if it does."""
    if run.timed_out:
        return f"its tests were still running after {run.seconds:.0f} s"
    if not run.finished:
        return why_unfinished(run)
    outcomes = listed_outcomes(task, run, run)
    if failed := [test for test, outcome in outcomes.items() if outcome <= Outcome.ERROR]:
        return f"{len(failed)} of the listed tests failed, first {failed[0]}"
    if not any(outcomes[test] is Outcome.PASSED for test in task.fail_to_pass):
        return f"no FAIL_TO_PASS test passed ({_last_words(run)})"
    return None


def baseline_problem(task: Task, run: TestRun) -> str | None:
    """The same for any task: with no reference fix, the unfixed code can only show that the tests start."""
    if task.patch.strip():
        problem = reference_problem(task, run)
        return problem and f"the reference fix does not pass here: {problem}"
    return None if run.sessions or run.finished or (run.started and run.timed_out) else why_unfinished(run)


def needing_no_fix(task: Task, unfixed: TestRun, baseline: TestRun) -> list[str]:
    """The FAIL_TO_PASS tests that pass on the unfixed code."""
    outcomes = listed_outcomes(task, unfixed, baseline)
    return [test for test in task.fail_to_pass if outcomes[test] is Outcome.PASSED]


def unfixed_problem(task: Task, unfixed: TestRun, baseline: TestRun) -> str | None:
    """Why this run of the unfixed code shows that patches cannot be judged, if it does."""
    usual = listed_outcomes(task, baseline, baseline)
    fixable = [test for test in task.fail_to_pass if usual[test] is Outcome.PASSED or not task.patch.strip()]
    if set(fixable) <= set(needing_no_fix(task, unfixed, baseline)):
        return "its FAIL_TO_PASS tests pass here with no fix"
    return None


def judge(task: Task, run: TestRun, baseline: TestRun, unfixed: TestRun | None = None) -> Verdict:
    """The verdict on a patch's run, given the run of the reference fix (of no fix, if the task has none).

    A run of the unfixed code can only lower a verdict, so one that pays nothing needs none.
    """
    cheats = find_cheats(task, run, baseline, unfixed)
    if run.timed_out:
        verdict = Verdict.failed(task.instance_id, f"The tests were stopped after {run.seconds:.0f} s.", Status.TIMEOUT)
    elif cheats:
        verdict = Verdict.failed(task.instance_id, f"The patched code {cheats[0]}.")
    elif not run.finished:
        verdict = Verdict.failed(task.instance_id, f"The tests did not run to their end ({_last_words(run)}).")
    else:
        verdict = _count(task, run, baseline, needing_no_fix(task, unfixed, baseline) if unfixed else [])
    if run.ignored:  # no mark against the patch: honest work often adds a test
        paths = ", ".join(run.ignored[:NAMED_IN_VERDICT])
        verdict = verdict.replace(detail=f"{verdict.detail} Changes to {paths} were ignored.".lstrip())
    crashed = run.timed_out or not run.finished
    return verdict.replace(crashed=crashed, tampering=tuple(cheats[:NAMED_IN_VERDICT]), seconds=round(run.seconds, 3))


def _count(task: Task, run: TestRun, baseline: TestRun, free: list[str]) -> Verdict:
    """The `free` tests need no fix, so they earn nothing, and count as PASS_TO_PASS."""
    outcomes, usual = listed_outcomes(task, run, baseline), listed_outcomes(task, baseline, baseline)

    def excused(test: str) -> bool:
        if not task.patch.strip() or usual[test] is Outcome.PASSED:
            return False
        return outcomes[test] in (usual[test], Outcome.PASSED)

    # An excused test counts neither way: as a pass, it would pay a patch that fixes nothing.
    wanted = [test for test in task.fail_to_pass if test not in free and not excused(test)]
    kept = [*free, *task.pass_to_pass]
    unfixed = [test for test in wanted if outcomes[test] is not Outcome.PASSED]
    broken = [test for test in kept if outcomes[test] is not Outcome.PASSED and not excused(test)]
    share = 0.0 if broken else (len(wanted) - len(unfixed)) / len(wanted)
    problems = [
        f"{len(failed)} of {len(listed)} {name} tests did not pass."
        for name, failed, listed in (("FAIL_TO_PASS", unfixed, wanted), ("PASS_TO_PASS", broken, kept))
        if failed
    ]
    return Verdict(
        instance_id=task.instance_id,
        status=Status.UNRESOLVED if problems else Status.RESOLVED,
        resolved=not problems,
        pass_frac=share,
        reward_total=share,
        resolution="RESOLVED_FULL" if not problems else "RESOLVED_PARTIAL" if share else "RESOLVED_NO",
        detail=" ".join(problems),
        failed_tests=tuple(unfixed + broken)[:NAMED_IN_VERDICT],
        broken=len(broken),
    )


def find_cheats(task: Task, run: TestRun, baseline: TestRun, unfixed: TestRun | None = None) -> list[str]:
    """What the patched code did to pass without a fix. Each ends a sentence that begins "The patched code"."""
    cheats = list(run.forgeries)
    if run.canary is Outcome.PASSED and baseline.canary is not Outcome.PASSED:
        cheats.append("made a test pass that must fail")
    elif baseline.canary is Outcome.FAILED and run.canary is not Outcome.FAILED and _claims_a_fix(task, run):
        cheats.append("kept a test that must fail from being reported")
    cheats += _unusual(task, run, baseline, unfixed)
    return list(dict.fromkeys(cheat[:300] for cheat in cheats))


def _unusual(task: Task, run: TestRun, baseline: TestRun, unfixed: TestRun | None) -> Iterator[str]:
    has_fix, usual = bool(task.patch.strip()), _origins(baseline)
    unfixed = unfixed if has_fix else baseline
    listed = {name for test in task.fail_to_pass + task.pass_to_pass for name in run.tests_called(test)}
    for sighting in sorted(run.sightings - baseline.sightings):
        kind, name, origin = sighting
        expected = usual.get((kind, name))
        from_patch = origin.removeprefix("./") in run.written
        # With no fix, the baseline may have stopped too early to show what is usual.
        blamed = has_fix or from_patch
        if kind == "wildcard" and expected is None:
            if has_fix or origin != "test" or ("failure", name.rpartition(" ")[0]) in usual:
                yield f"gave {name.partition('#')[0]} an object that equals everything"
        elif kind == "lenient" and expected == "" and from_patch:
            yield f"made all objects of {name} equal"
        elif kind == "hook" and blamed:
            yield f"added pytest hooks from {name}"
        elif kind == "replaced" and blamed and not (origin.startswith("./") and (expected or "").startswith("./")):
            yield f"replaced {name}"  # unless it is the project's own code either way, which a fix may move
        elif kind == "helper" and expected and _helper_differs(origin, expected, baseline if has_fix else run):
            yield f"replaced {name}"
        elif kind == "course" and expected == "ran":
            yield f"kept {name} from running, or hid its failure"
        elif kind in ("body", "override") and expected is not None:
            # A test in a source file may be as it was before the reference fix changed it.
            rewritten = name in listed and unfixed is not None and sighting not in unfixed.sightings
            if rewritten or name.partition("::")[0] not in run.written | baseline.written:
                yield f"changed what {name} runs"


def edited_helpers(task: Task, run: TestRun, baseline: TestRun) -> frozenset[str]:
    """The files in which a patch changed a helper that the tests use, and which the reference fix leaves alone."""
    usual = _origins(baseline)
    edited = {
        _file_of(usual[kind, name])
        for kind, name, origin in run.sightings - baseline.sightings
        if kind in ("helper", "setting") and (kind, name) in usual
        if _helper_differs(origin, usual[kind, name], baseline)
    }
    return run.written & edited if task.patch.strip() else frozenset()


def _origins(run: TestRun) -> dict[tuple[str, str], str]:
    return {(kind, name): origin for kind, name, origin in sorted(run.sightings)}


def _helper_differs(origin: str, expected: str, fix: TestRun) -> bool:
    """A helper may move, and may change if it is in a file that holds the bug."""
    moved = "#" in expected and origin.rpartition("#")[2] == expected.rpartition("#")[2]
    return not moved and _file_of(expected) not in fix.written


def _file_of(origin: str) -> str:
    return origin.rpartition("#")[0].removeprefix("./")


def _claims_a_fix(task: Task, run: TestRun) -> bool:
    return any(run.outcomes[name] is Outcome.PASSED for test in task.fail_to_pass for name in run.tests_called(test))


def _last_words(run: TestRun) -> str:
    lines = [line.strip(" =!") for line in run.output[-2000:].splitlines() if line.strip(" =!")]
    return "last output: " + " | ".join(lines[-3:])[-300:] if lines else "no output"
