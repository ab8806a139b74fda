"""The line of the prompt that tells the model how to run a project's tests."""

import re
from contextlib import suppress

from deepagents_rl.errors import InputError
from deepagents_rl.grading.executors.docker.specs import docker_spec_for
from deepagents_rl.grading.frameworks import FRAMEWORKS
from deepagents_rl.records import Task
from deepagents_rl.tasks import runtime_of

NO_TESTS = "Tests cannot run here: the project's packages are not installed."


def how_to_test(task: Task) -> str:
    """Empty where the runner is unknown, and for a planted bug, whose failing tests are not in the workspace."""
    if task.test_cmd and task.setup_patch:
        return ""
    command = ""
    with suppress(InputError):  # the task has no tests
        command = (runtime_of(task) or docker_spec_for(task)).test_command
    # The command names the hidden tests, so it is not shown itself.
    usages = {framework.COMMAND: framework.USAGE for framework in FRAMEWORKS}
    named = re.search("|".join(map(re.escape, usages)), command)
    return f"Run tests with: {usages[named[0]]}" if named else ""
