"""The cache folder, and filling it safely from many threads and processes."""

import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def cache_dir() -> Path:
    """`DARL_CACHE`, or the platform's cache folder. It may not exist yet."""
    chosen = os.environ.get("DARL_CACHE", "").strip()
    return Path(os.path.abspath(os.path.expanduser(chosen))) if chosen else user_cache_path("deepagents-rl")


def digest(*parts: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes away from `path`. The system frees the lock if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        yield


def build_once(path: Path, build: Callable[[Path], None]) -> Path:
    """Give the folder `path`, first having `build` fill it if it is not there.

    `build` gets an empty folder that is renamed to `path` when it returns, so `path` is whole or absent.
    """
    if path.is_dir():
        return path
    with locked(path):
        if path.is_dir():
            return path
        for abandoned in path.parent.glob(f".{glob.escape(path.name)}.draft-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A new name each time: a child of a killed builder may still be writing to the old draft.
        draft = path.with_name(f".{path.name}.draft-{uuid.uuid4().hex[:8]}")
        draft.mkdir()
        try:
            draft.chmod(0o755)  # sandboxed commands may run as another user
            build(draft)
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return path
