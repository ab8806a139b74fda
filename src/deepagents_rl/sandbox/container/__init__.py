"""Containers of a task's image, for its hidden tests and for the model's commands.

Only this module and `layout` can be imported without the `grader` extra.
"""

from contextlib import closing
from importlib.util import find_spec

_ANSWER_WITHIN_S = 5


def engine_answers() -> bool:
    """Whether the `grader` extra is installed, and an engine answers where the `docker` command would look."""
    if not (find_spec("docker") and find_spec("swebench")):
        return False
    import docker

    from deepagents_rl.sandbox.container.engine import ENGINE_ERRORS

    try:
        with closing(docker.from_env(timeout=_ANSWER_WITHIN_S)) as client:
            return bool(client.ping())
    except ENGINE_ERRORS:
        return False
