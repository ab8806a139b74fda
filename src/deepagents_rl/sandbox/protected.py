"""The user's files that hold fixes or secrets, and that every sandbox must therefore hide."""

from pathlib import Path

from deepagents_rl.config import Config
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks import spec_path


def protected_files(config: Config, secrets: Secrets, *specs: str | Path) -> list[Path]:
    """The secrets' files, and the task files of the config and of `specs`, whichever of them is in use."""
    return [*filter(None, (spec_path(spec) for spec in (*config.task_specs(), *specs) if spec)), *secrets.files]
