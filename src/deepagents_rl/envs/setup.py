"""An environment with its tasks and grader, for the commands that play episodes and do not train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from deepagents_rl.config import Config
from deepagents_rl.envs.base import Environment
from deepagents_rl.envs.registry import make_env
from deepagents_rl.errors import GraderUnavailable
from deepagents_rl.grading import open_grader
from deepagents_rl.grading.graders.base import Grader, Submission
from deepagents_rl.records import Task, Verdict
from deepagents_rl.sandbox import Sandbox, protected_files
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks.sources.fetching import frozen_sources


class EnvSetup(NamedTuple):
    """An environment, the tasks that it has loaded, and the grader if it needs one."""

    env: Environment
    tasks: list[Task]
    grader: Grader | None


@contextmanager
def open_env_setup(config: Config, spec: str, secrets: Secrets) -> Iterator[EnvSetup]:
    """The tasks are loaded and not yet prepared. No command of the model's can read their file, or the secrets'."""
    sandbox = Sandbox(config.sandbox, protected_files(config, secrets, spec), config.grader)
    env = make_env(config, sandbox)
    token = secrets.get("SWE_GRADER_TOKEN")
    with frozen_sources():
        tasks = env.load_tasks(spec)
        with open_grader(config.grader, sandbox, token) if env.needs_grader else nullcontext() as grader:
            yield EnvSetup(env, tasks, _Reporting(grader) if grader else None)


class _Reporting:
    """With no run to save and stop, a grader that is gone is one more fault to report."""

    def __init__(self, grader: Grader) -> None:
        self.grader = grader

    def ready(self, tasks: Sequence[Task]) -> list[Task]:
        return self.grader.ready(tasks)

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        try:
            return self.grader.grade(submissions)
        except GraderUnavailable as error:
            return [Verdict.fault(task.instance_id, str(error)) for task, _ in submissions]
