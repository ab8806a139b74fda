"""What a task's tests need in order to run without Docker, and the Python environments that provide it."""

from deepagents_rl.tasks.runtimes.environments import PythonEnv, python_env
from deepagents_rl.tasks.runtimes.runtime import Runtime, runtime_of

__all__ = ["PythonEnv", "Runtime", "python_env", "runtime_of"]
