"""Checks of this machine's disk and GPU."""

import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from deepagents_rl.cache import cache_dir
from deepagents_rl.cli.checks.result import Result
from deepagents_rl.config import Config
from deepagents_rl.errors import DarlError
from deepagents_rl.secrets import Secrets

_LEAST_GB, _COMFORTABLE_GB = 2, 10


def disk() -> Result:
    fix = "Free some space, or move the cache with DARL_CACHE and the run with --out."
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        raise DarlError(
            f"{cache_dir()} cannot be written ({error.strerror}). Set DARL_CACHE to one that can."
        ) from error
    free = {path: shutil.disk_usage(path).free / 1e9 for path in (cache_dir(), Path.cwd())}
    detail = "Free: " + ", ".join(f"{gb:.1f} GB at {path}" for path, gb in free.items()) + "."
    if min(free.values()) < _LEAST_GB:
        raise DarlError(f"{detail} A model and its checkpoints will not fit. {fix}")
    return Result("warn", f"{detail} {fix}") if min(free.values()) < _COMFORTABLE_GB else Result("ok", detail)


def gpu(config: Config, secrets: Secrets) -> Result:
    if not all(map(find_spec, ("torch", "trl", "peft"))):
        return Result("skip", 'This install cannot train. To train here too, run: pip install ".[train]"')
    try:
        from deepagents_rl.agent.policies.local import describe_plan
    except (ImportError, RuntimeError) as error:
        fix = 'In a new virtual environment, run: pip install ".[train]" -c requirements.lock'
        raise DarlError(f"The training libraries do not import ({error}). {fix}") from error
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ and not shutil.which("nvidia-smi"):
        return Result("skip", "The training libraries import. This kernel has no GPU: a smoke run tests that.")
    return Result("ok", "\n".join(describe_plan(config, secrets.get("HF_TOKEN"))))
