"""From one patch to one verdict, wherever the task's tests run."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Protocol

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.errors import DarlError, Fault, InputError
from deepagents_rl.grading.memo import Memo
from deepagents_rl.grading.results import TestRun, baseline_problem, judge
from deepagents_rl.grading.sandboxed import SandboxBackend
from deepagents_rl.grading.staging import MAX_PATCH_BYTES
from deepagents_rl.records import Status, Task, Verdict
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks.patches import PatchError, normalize_patch, patch_bytes

RULES_VERSION = 3
"""Raise it when a change could alter a verdict: stored verdicts then lapse."""
REMEMBERED_BASELINES = 512
SLOWDOWN_ALLOWED = 20
LEAST_TIME_LIMIT_S = 120

Progress = Callable[[str], None]


class Runner(Protocol):
    """Safe to call from several threads."""

    def check(self, task: Task) -> None:
        """Raise `InputError` if the task can never be graded, or `DarlError` if it cannot on this machine."""

    def fingerprint(self, task: Task) -> str:
        """A digest of all that a verdict depends on but the patch: the row, its source, the limits and our rules."""

    def prepare(self, task: Task, progress: Progress) -> None:
        """Fetch what the task needs, without evicting another's. Raises `DarlError` if it cannot."""

    def run(self, task: Task, patch: str, timeout_s: float | None = None) -> Verdict:
        """Grade a patch. Trouble on our side is a fault verdict. `timeout_s` can only lower the limit."""

    def run_tests(self, task: Task, patch: str, timeout_s: float | None = None) -> TestRun:
        """Run the tests once under a patch, which may be empty, and judge nothing. Raises `PatchError` or `Fault`."""


class Backend(Protocol):
    """A place where tests run."""

    def check(self, task: Task) -> None: ...

    def identity(self, task: Task) -> str:
        """What a verdict depends on beyond the row."""

    def prepare(self, task: Task, progress: Progress) -> None: ...

    def run_tests(self, task: Task, patch: str, timeout_s: float, baseline: TestRun | None) -> TestRun:
        """`baseline` is None for the task's own patches, which are trusted."""


def screen(task: Task, patch: str) -> Verdict | None:
    """The verdict on a patch that is empty or too large, which takes no test run."""
    if len(patch) > MAX_PATCH_BYTES or len(patch_bytes(patch)) > MAX_PATCH_BYTES:
        return Verdict.failed(task.instance_id, f"The patch is over {MAX_PATCH_BYTES >> 20} MiB.", Status.BAD_PATCH)
    if not normalize_patch(patch):
        return Verdict.failed(task.instance_id, "The patch is empty.")
    return None


@contextmanager
def open_runner(config: GraderConfig, sandbox: Sandbox) -> Iterator[Runner]:
    """A runner that uses the sandbox for tasks with a `test_cmd`, and Docker for the rest."""
    lock = threading.Lock()
    docker: list[Backend] = []
    with ExitStack() as stack:
        sandboxed = stack.enter_context(closing(SandboxBackend(sandbox)))

        def backend_for(task: Task) -> Backend:
            if task.test_cmd:
                return sandboxed
            from deepagents_rl.grading.docker import open_docker
            from deepagents_rl.grading.docker.recipes import recipe_for

            recipe_for(task)  # a row that nothing can grade is told so, not asked to install Docker
            with lock:
                if not docker:
                    docker.append(stack.enter_context(open_docker(config)))
                return docker[0]

        yield Referee(backend_for, config.timeout_s)


class Referee:
    """Judges each patch beside a run of the reference fix.

    That run shows that the set-up works, so a later failure is the patch's own. It also shows which tests skip
    anyway, how long they take, and what the project does to pytest when it is honest.
    """

    def __init__(self, backend_for: Callable[[Task], Backend], timeout_s: float) -> None:
        self._backend_for = backend_for
        self._timeout_s = timeout_s
        self._baselines: Memo[TestRun] = Memo(REMEMBERED_BASELINES)

    def check(self, task: Task) -> None:
        if not task.fail_to_pass:
            raise InputError(
                f"{task.instance_id}: FAIL_TO_PASS is empty, so no test could tell a fix from none. List the tests "
                "that the fix makes pass, or use a dataset that has them, such as hf:SWE-bench/SWE-smith:train."
            )
        self._backend_for(task).check(task)

    def fingerprint(self, task: Task) -> str:
        parts = (RULES_VERSION, task.fingerprint(), self._timeout_s, self._backend_for(task).identity(task))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def prepare(self, task: Task, progress: Progress) -> None:
        self._backend_for(task).prepare(task, progress)

    def run_tests(self, task: Task, patch: str, timeout_s: float | None = None) -> TestRun:
        backend = self._backend_for(task)
        backend.check(task)
        return backend.run_tests(task, patch, self._limit(timeout_s), None)

    def run(self, task: Task, patch: str, timeout_s: float | None = None) -> Verdict:
        try:
            return screen(task, patch) or self._judge(task, patch, self._limit(timeout_s))
        except PatchError as error:
            return Verdict.failed(task.instance_id, f"The patch does not apply: {error}", Status.BAD_PATCH)
        except (DarlError, OSError) as error:
            return Verdict.fault(task.instance_id, str(error))

    def _limit(self, timeout_s: float | None) -> float:
        return min(timeout_s or self._timeout_s, self._timeout_s)

    def _judge(self, task: Task, patch: str, timeout_s: float) -> Verdict:
        self.check(task)
        key = self.fingerprint(task)
        baseline, known = self._baselines.get(key, lambda: self._run_baseline(task))
        if not known and normalize_patch(patch) == normalize_patch(task.patch) and baseline.seconds <= timeout_s:
            return judge(task, baseline, baseline)
        if task.patch.strip():  # an endless loop should not hold up a training step for the whole limit
            timeout_s = min(timeout_s, max(LEAST_TIME_LIMIT_S, SLOWDOWN_ALLOWED * baseline.seconds))
        run = self._backend_for(task).run_tests(task, patch, timeout_s, baseline)
        verdict = judge(task, run, baseline)
        if verdict.resolved or (run.started and "No space left on device" not in run.output):
            return verdict
        # The set-up may have broken since. Asking the reference fix again is a test that no patch can sway.
        self._baselines.forget(key)
        baseline, _ = self._baselines.get(key, lambda: self._run_baseline(task))
        if run.timed_out or verdict.tampering:
            return verdict
        # It works now, but may not have a moment ago, as when another run had filled the disk.
        return judge(task, self._backend_for(task).run_tests(task, patch, timeout_s, baseline), baseline)

    def _run_baseline(self, task: Task) -> TestRun:
        try:
            run = self._backend_for(task).run_tests(task, task.patch, self._timeout_s, None)
            if not (problem := baseline_problem(task, run)):
                return replace(run, output="")
        except PatchError as error:
            problem = f"the reference fix does not apply ({error})"
        raise Fault(f"{task.instance_id} cannot be graded, as {problem}. Run `darl tasks check` on the task.")
