"""Putting a model to work on the user's own repository, and choosing among its tries."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from deepagents_rl.agent.loop import TurnListener, play
from deepagents_rl.agent.policy import EpisodeJob, Policy
from deepagents_rl.authoring.startup import why_tests_cannot_start, without_colours
from deepagents_rl.envs.base import Environment
from deepagents_rl.envs.localize import LocalizeEnv
from deepagents_rl.envs.localize.answers import named_places
from deepagents_rl.errors import DarlError, Fault, InputError
from deepagents_rl.grading.cheats import find_cheats
from deepagents_rl.grading.executors.sandbox import plant_report
from deepagents_rl.grading.protection import drop_protected_changes
from deepagents_rl.grading.results import TestOutcome, TestRun
from deepagents_rl.records import Record, Task
from deepagents_rl.sandbox import OVERSIZE_PATCH, Sandbox
from deepagents_rl.tasks import fields, source_tree
from deepagents_rl.tasks.patches.applying import Tree, read_entry, write_changes
from deepagents_rl.tasks.patches.parsing import PatchError
from deepagents_rl.tasks.runtimes.generated import generated_files
from deepagents_rl.tasks.runtimes.requirements import detect_requirements

log = logging.getLogger(__name__)

_NOT_RUNNABLE = (126, 127)
_NOT_STARTED = re.compile(r"ModuleNotFoundError|ImportError")
_BEYOND_A_PATCH = re.compile(r"unrecognized arguments|file or directory not found|git ignores")
"""A patch may change neither the tests nor their settings, and holds no file that git ignores."""
_RESULTS = {None: "a patch", True: "a patch that passes", False: "a patch that fails ({!a})"}
_IDLE = (TestOutcome.SKIPPED, TestOutcome.XFAIL)


class Candidate(Record):
    """A patch that one of the tries made."""

    sample: int
    patch: str
    passed: bool | None = None
    """None without a test command."""
    objection: str = ""


def repository_task(
    repo: str | Path, issue: str, test_cmd: str | None = None, requirements: Sequence[str] | None = None
) -> Task:
    """A task on a folder as it is now, or on a git URL. Tests get the declared packages by default."""
    if not issue.strip():
        raise InputError("The issue is empty. Say what is wrong, in quotes.")
    folder = Path(repo).expanduser()
    if not folder.is_dir() and not fields.git_url(str(repo)):
        raise InputError(f"{fields.without_password(str(repo))} is not a folder, a git URL or owner/name.")
    source = str(folder.resolve() if folder.is_dir() else repo)
    task = Task(instance_id="solve", problem_statement=issue, repo=source, test_cmd=(test_cmd or "").strip() or None)
    tree = source_tree(task)
    if task.test_cmd and requirements is None:
        requirements = [*detect_requirements(tree, all_plugins=True), "pytest"]
    return task.replace(requirements=tuple(requirements or ()), setup_patch=generated_files(tree, source))


class UserTests:
    """The user's test command, as the judge of patches.

    It is first run on the untouched repository, so that a useless command is known before a model is paid for.
    """

    def __init__(self, sandbox: Sandbox, task: Task, timeout_s: float) -> None:
        if not sandbox.can_execute:
            raise DarlError(f"--test-cmd cannot be run. {sandbox.explanation}")
        self._sandbox, self._task, self._timeout_s = sandbox, task, timeout_s
        self._before = before = self._run("", None)
        if before.exit_code in _NOT_RUNNABLE:
            raise InputError(
                f"--test-cmd cannot run in the sandbox: {before.output.strip()[-300:]!r}. "
                "Name the packages that it needs with --requirement."
            )
        cause = self._why_not_started(before)
        if _BEYOND_A_PATCH.search(cause):
            raise InputError(f"--test-cmd cannot start its tests. {cause}")
        if before.exit_code == 0:
            log.warning("--test-cmd passes already, so it can only show that a patch breaks nothing.")
        elif cause:  # this may be the very issue
            log.warning("Before any patch, --test-cmd cannot start its tests. %s", cause)
        else:
            last_line = without_colours(before.output).strip().rpartition("\n")[2]
            log.info("Before any patch, --test-cmd fails: %r", last_line[-200:])
        if not (before.sessions or cause):
            log.warning("--test-cmd ran no test framework that the grader can read, so only its exit status counts.")

    def objection(self, patch: str) -> str:
        """Why a patch does not pass. Empty if it does."""
        try:
            run = self._run(patch, self._before)
        except PatchError as error:
            return f"it does not apply: {error}"
        if run.exit_code != 0:
            cause = self._why_not_started(run)
            return f"the tests cannot start. {cause}" if cause else "the command fails"
        if not (self._before.sessions or run.sessions):
            return ""
        if not run.finished:
            return "the tests did not run to their end"
        tests = tuple(test for test, outcome in self._before.outcomes.items() if outcome not in _IDLE)
        if cheats := find_cheats(self._task.replace(fail_to_pass=tests), run, self._before):
            return f"it {cheats[0]}"
        for test in tests:
            # A file that could not be imported stood in for its tests, and a test's parameters may vary by run.
            renamed = self._before.outcomes[test] is TestOutcome.ERROR or run.tests_called(test.partition("[")[0])
            if run.outcome(test) is not TestOutcome.PASSED and (test in run.outcomes or not renamed):
                return f"{test} does not pass"
        return ""

    def _why_not_started(self, run: TestRun) -> str:
        """Empty if a test ran, or if the command's tests are none that we can read."""
        ran = any("::" in test or outcome is not TestOutcome.ERROR for test, outcome in run.outcomes.items())
        if ran or run.exit_code == 0 or run.timed_out or not (run.sessions or _NOT_STARTED.search(run.output)):
            return ""
        return why_tests_cannot_start(run.output, source_tree(self._task))

    def _run(self, patch: str, before: TestRun | None) -> TestRun:
        with self._sandbox.workspace(self._task) as workspace:
            # The user's tests judge the patch as they were written: weakening them is the easiest way to pass.
            # The files that their command names are not held back, as one of them may be the code to fix.
            tree = Tree(partial(read_entry, workspace.root))
            admission = drop_protected_changes(tree, self._task, patch, command="")
            write_changes(workspace.root, tree.changes)
            run_command = plant_report(workspace, before)
            return admission.noted_on(run_command(self._task.test_cmd or "", self._timeout_s, workspace.import_path()))


def solve(
    env: Environment,
    policy: Policy,
    task: Task,
    tests: UserTests | None,
    samples: int,
    on_turn: TurnListener | None = None,
) -> Candidate | None:
    """The best of several tries, or None if none changed anything. The first try is greedy.

    A patch that passes comes first, then the one that most tries agree on, then the shortest.
    """
    train = env.config.train
    jobs = [
        EpisodeJob(task, train.seed + n, train.temperature if n else 0.0, train.top_p, sample=n) for n in range(samples)
    ]
    attempts = list(play(env, policy, jobs, on_turn))
    if all(attempt.outcome is None for attempt in attempts):
        raise Fault(attempts[0].error)
    candidates: dict[str, Candidate] = {}
    votes: Counter[str] = Counter()
    for sample, attempt in enumerate(attempts):
        patch = attempt.outcome.patch if attempt.outcome else ""
        if patch in ("", OVERSIZE_PATCH):
            result = attempt.error or ("its patch is too large" if patch else "no change")
        else:
            votes[patch] += 1
            if patch not in candidates:
                objection = tests.objection(patch) if tests else ""
                passed = not objection if tests else None
                candidates[patch] = Candidate(sample=sample, patch=patch, passed=passed, objection=objection)
            result = _RESULTS[candidates[patch].passed].format(candidates[patch].objection)
        log.info("Try %d (%s): %s", sample + 1, attempt.stop, result)
    return min(candidates.values(), key=lambda c: (not c.passed, -votes[c.patch], len(c.patch)), default=None)


def locate(env: LocalizeEnv, policy: Policy, task: Task, on_turn: TurnListener | None = None) -> list[str]:
    """Each `path` or `path::function` of a greedy try's answer, if the repository has that file."""
    [attempt] = play(env, policy, [EpisodeJob(task)], on_turn)
    if attempt.outcome is None:
        raise Fault(attempt.error)
    files = env.sandbox.baseline(task).files()
    places = () if attempt.outcome.failure else named_places(attempt.turns[-1].text, files)
    return sorted("::".join(filter(None, place)) for place in places if place[0] in files)
