"""The line of the prompt that tells the model how to run a project's tests."""

from contextlib import suppress

from deepagents_rl.errors import InputError
from deepagents_rl.grading.executors.docker.specs import docker_spec_for
from deepagents_rl.records import Task
from deepagents_rl.tasks import runtime_of

NO_TESTS = "Tests cannot run here: the project's packages are not installed."
_USAGE = {
    "tests/runtests.py": "python tests/runtests.py --parallel 1 FOLDER.MODULE, for tests/FOLDER/MODULE.py",
    "bin/test": "python bin/test FILE -k NAME",
    "pytest": "python -m pytest -q FILE -k NAME",
    "unittest": "python -m unittest MODULE",
}
"""By a word of the task's test command. That command names the hidden tests, so it is not shown itself."""


def how_to_test(task: Task) -> str:
    """Empty where the runner is unknown, and for a planted bug, whose failing tests are not in the workspace."""
    if task.test_cmd and task.setup_patch:
        return ""
    command = ""
    with suppress(InputError):  # the task has no tests
        command = (runtime_of(task) or docker_spec_for(task)).test_command
    return next((f"Run tests with: {usage}" for word, usage in _USAGE.items() if word in command), "")
