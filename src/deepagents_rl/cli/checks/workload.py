"""Checks that use the config's own tasks: loading them, confining commands, and grading."""

import platform

from deepagents_rl.cli.checks.result import Result
from deepagents_rl.config import Config
from deepagents_rl.errors import DarlError
from deepagents_rl.grading import open_grader
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.publishing.inputs import HUB_ROWS, preview_tasks
from deepagents_rl.recipes import require_planted
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.secrets import Secrets

_PATIENCE_S = 10.0


class Workload:
    """`tasks` comes first: the other checks use what it found."""

    def __init__(self, config: Config, secrets: Secrets, sandbox: Sandbox) -> None:
        self._config, self._secrets, self._sandbox = config, secrets, sandbox
        self._tested: dict[str, Task] = {}

    def tasks(self) -> Result:
        require_planted(self._config)
        sets = preview_tasks(self._config, self._sandbox)
        self._tested = {task.instance_id: task for found in sets if found.needs_grader for task in found.tasks}
        counts = (
            f"{key}: {len(tasks)}{' or more' * (len(tasks) == HUB_ROWS)} in {spec}" for key, spec, _, tasks in sets
        )
        return Result("ok", "; ".join(counts) + ".")

    def confinement(self) -> Result:
        if not self._sandbox.can_execute:
            raise DarlError(self._sandbox.explanation)
        return Result("warn" if self._sandbox.tier == "unconfined" else "ok", self._sandbox.explanation)

    def docker_platform(self) -> Result:
        if all(task.test_cmd for task in self._tested.values()):
            return Result("skip", "No task that was loaded needs Docker.")
        if platform.machine().lower() in ("arm64", "aarch64"):
            return Result(
                "warn",
                "The tasks' images are linux/amd64, and this machine is Arm. A grader here runs them under emulation, "
                "which is slow and fails some tests. Turn on Rosetta or QEMU in Docker and run `darl tasks check`, "
                "or grade on an x86-64 machine.",
            )
        return Result("ok", "The tasks' images are linux/amd64, like this machine.")

    def grader(self) -> Result:
        """Grades one reference fix, since a grader that answers may still be unable to run tests."""
        if not self._tested:
            return Result("skip", "No task that was loaded needs tests.")
        settings = self._config.grader
        settings = settings.model_copy(update={"patience_s": min(settings.patience_s, _PATIENCE_S)})
        where = settings.url or "this machine"
        with open_grader(settings, self._sandbox, self._secrets.get("SWE_GRADER_TOKEN")) as grader:
            ready = grader.ready(list(self._tested.values()))
            if not ready:
                raise DarlError(f"No task is ready on {where}. Start the grader with --prefetch, and let it finish.")
            detail = f"{len(ready)} of {len(self._tested)} tasks are ready on {where}."
            if (task := next((task for task in ready if task.patch), None)) is None:
                return Result("warn", f"{detail} None has a reference fix to try it with.")
            (verdict,) = grader.grade([Submission(task, task.patch)])
        if not verdict.resolved:
            raise DarlError(
                f"The reference fix of {task.instance_id} came back as {verdict.status}: "
                f"{verdict.error or verdict.detail} Run `darl tasks check` where the grader runs."
            )
        return Result("ok", f"{detail} The reference fix of {task.instance_id} resolves it.")
