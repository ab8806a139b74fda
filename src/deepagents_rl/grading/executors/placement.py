"""Where a task's tests run: in the sandbox, in Docker, or nowhere on this machine."""

from functools import cached_property
from typing import Literal

from deepagents_rl.errors import Unrunnable
from deepagents_rl.grading.executors.docker.specs import docker_spec_for
from deepagents_rl.records import Task
from deepagents_rl.sandbox.container import engine_answers
from deepagents_rl.tasks import runtime_of

Place = Literal["sandbox", "docker"]


class Placement:
    """Follows `grader.runtime`. The engine is asked once, so a run never changes place half way."""

    def __init__(self, setting: Literal["auto"] | Place) -> None:
        self._setting = setting

    def of(self, task: Task) -> Place:
        """Raises `InputError` for a row that nothing can grade, and `Unrunnable` for one that cannot be here."""
        if task.test_cmd:
            return "sandbox"
        if _calls_httpbin(task):
            raise Unrunnable(task.instance_id, "its tests call httpbin.org, and graded code gets no network")
        if runtime_of(task) and not self._uses_docker:
            return "sandbox"
        docker_spec_for(task)  # a row that nothing can grade is told so, not asked to install Docker
        if self._uses_docker:
            return "docker"
        if self._setting == "sandbox":
            raise Unrunnable(task.instance_id, "its tests need Docker, and grader.runtime is sandbox")
        raise Unrunnable(
            task.instance_id,
            "its tests need Docker, and no engine answers. Install the 'grader' extra and check `docker info`, "
            "or use a home grader",
        )

    @cached_property
    def _uses_docker(self) -> bool:
        return engine_answers() if self._setting == "auto" else self._setting == "docker"


def _calls_httpbin(task: Task) -> bool:
    """SWE-bench lists these tests of requests only in rows that it checked with the public echo server in reach."""
    return task.repo == "psf/requests" and any("HTTP_200_OK" in test for test in task.fail_to_pass + task.pass_to_pass)
