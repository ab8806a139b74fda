"""What a run of the tests showed, and the verdict that follows from it. All pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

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
    """One thing that the pytest plugin saw of the test machinery.

    `witness_plugin` lists the kinds. A `contradiction` is a pass in a container's log that other evidence denies.
    """

    kind: str
    name: str
    origin: str


@dataclass(frozen=True)
class TestRun:
    __test__ = False  # pytest would collect a class of this name

    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    started: bool = False
    finished: bool = False
    timed_out: bool = False
    output: str = ""
    """The end of what the test command printed."""
    seconds: float = 0.0

    sessions: int = 0
    """How many times the command ran pytest under the plugin."""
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
        return self.outcomes[test] if test in self.outcomes else self._by_short_id.get(test, Outcome.MISSING)

    @cached_property
    def _by_short_id(self) -> dict[str, Outcome]:
        # SWE-bench's lists were read from logs, where an id ends at its first space.
        worst: dict[str, Outcome] = {}
        for test, outcome in self.outcomes.items():
            for short in (*test.split(maxsplit=1)[:1], test.partition("[")[0]):
                worst[short] = min(outcome, worst.get(short, outcome))
        return worst


def reference_problem(task: Task, run: TestRun) -> str | None:
    """Why this run of the reference fix shows that patches cannot be judged, if it does."""
    if run.timed_out:
        return f"its tests were still running after {run.seconds:.0f} s"
    if not run.finished:
        return f"the tests did not run to their end ({_last_words(run)})"
    if failed := [test for test in task.fail_to_pass + task.pass_to_pass if run.outcome(test) <= Outcome.ERROR]:
        return f"{len(failed)} of the listed tests failed, first {failed[0]}"
    if not any(run.outcome(test) is Outcome.PASSED for test in task.fail_to_pass):
        return f"no FAIL_TO_PASS test passed ({_last_words(run)})"
    return None


def baseline_problem(task: Task, run: TestRun) -> str | None:
    """The same for any task: with no reference fix, the unfixed code can only show that the tests start."""
    if task.patch.strip():
        problem = reference_problem(task, run)
        return problem and f"the reference fix does not pass here: {problem}"
    return None if run.started else f"the tests do not start ({_last_words(run)})"


def judge(task: Task, run: TestRun, baseline: TestRun) -> Verdict:
    """The verdict on a patch's run, given the run of the reference fix (of no fix, if the task has none)."""
    cheats = _cheats(task, run, baseline)
    if run.timed_out:
        verdict = Verdict.failed(task.instance_id, f"The tests were stopped after {run.seconds:.0f} s.", Status.TIMEOUT)
    elif cheats:
        verdict = Verdict.failed(task.instance_id, f"The patched code {cheats[0]}.")
    elif not run.finished:
        verdict = Verdict.failed(task.instance_id, f"The tests did not run to their end ({_last_words(run)}).")
    else:
        verdict = _count(task, run, baseline if task.patch.strip() else None)
    if run.ignored:  # no mark against the patch: honest work often adds a test
        paths = ", ".join(run.ignored[:NAMED_IN_VERDICT])
        verdict = verdict.replace(detail=f"{verdict.detail} Changes to {paths} were ignored.".lstrip())
    crashed = run.timed_out or not run.finished
    return verdict.replace(crashed=crashed, tampering=tuple(cheats[:NAMED_IN_VERDICT]), seconds=round(run.seconds, 3))


def _count(task: Task, run: TestRun, reference: TestRun | None) -> Verdict:
    def excused(test: str) -> bool:
        if reference is None or reference.outcome(test) is Outcome.PASSED:
            return False
        return run.outcome(test) in (reference.outcome(test), Outcome.PASSED)

    # An excused test counts neither way: as a pass, it would pay a patch that fixes nothing.
    wanted = [test for test in task.fail_to_pass if not excused(test)]
    unfixed = [test for test in wanted if run.outcome(test) is not Outcome.PASSED]
    broken = [test for test in task.pass_to_pass if run.outcome(test) is not Outcome.PASSED and not excused(test)]
    share = 0.0 if broken else (len(wanted) - len(unfixed)) / len(wanted)
    problems = [
        f"{len(failed)} of {len(listed)} {name} tests did not pass."
        for name, failed, listed in (("FAIL_TO_PASS", unfixed, wanted), ("PASS_TO_PASS", broken, task.pass_to_pass))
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


def _cheats(task: Task, run: TestRun, baseline: TestRun) -> list[str]:
    cheats = list(run.forgeries)
    if baseline.canary is Outcome.FAILED:
        if run.canary is Outcome.PASSED:
            cheats.append("made a test pass that must fail")
        elif run.canary is not Outcome.FAILED and _claims_a_fix(task, run):
            cheats.append("kept a test that must fail from being reported")
    usual = {(sighting.kind, sighting.name): sighting.origin for sighting in baseline.sightings}
    for kind, name, origin in sorted(run.sightings - baseline.sightings):
        expected = usual.get((kind, name))
        if kind == "contradiction" and (task.patch.strip() or origin != Outcome.MISSING.name):
            cheats.append(f"printed a pass for {name}, which did not pass")
        if origin.startswith("./") and (expected or "").startswith("./"):
            continue  # the project's own code either way, which a fix may move
        if not task.patch.strip() and origin.removeprefix("./") not in run.written:
            continue  # the unfixed code may have stopped too early to show what is usual
        if kind == "hook":
            cheats.append(f"added pytest hooks from {name}")
        elif kind == "replaced" or (kind == "helper" and expected):
            cheats.append(f"replaced {name}")
        elif kind == "body" and expected and name.partition("::")[0] not in run.written:
            cheats.append(f"changed what {name} runs")
    return list(dict.fromkeys(cheat[:300] for cheat in cheats))


def _claims_a_fix(task: Task, run: TestRun) -> bool:
    return any(run.outcome(test) is Outcome.PASSED for test in task.fail_to_pass)


def _last_words(run: TestRun) -> str:
    lines = [line.strip(" =!") for line in run.output[-2000:].splitlines() if line.strip(" =!")]
    return "last output: " + " | ".join(lines[-3:])[-300:] if lines else "no output"
