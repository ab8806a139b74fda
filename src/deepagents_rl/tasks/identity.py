"""Telling by content whether two tasks are the same, on any machine and wherever their files lie."""

import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path

from deepagents_rl.cache import digest
from deepagents_rl.records import Task
from deepagents_rl.tasks.sources.fetching import local_source, source_tree


def task_digest(task: Task) -> str:
    """Of the row and, if its source is on this machine, of the files. Nothing is downloaded."""
    if local_source(task) is None:
        return row_digest(task)
    return digest(row_digest(task.replace(repo=None, base_commit=None)), _tree_digest(source_tree(task)))


def row_digest(task: Task) -> str:
    """It leaves out the split and a folder's path. A field that a later release adds counts only where it is set."""
    unplaced = {"split", "repo"} if task.repo and os.path.isabs(task.repo) else {"split"}
    return digest(json.dumps(task.model_dump(exclude=unplaced, exclude_defaults=True), sort_keys=True, default=str))


def file_digests(root: Path) -> dict[str, str]:
    """Names and bytes only: modes do not survive every way of copying a folder to another machine."""
    files = {}
    for path in root.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                files[path.relative_to(root).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return files


@lru_cache(maxsize=1024)  # a source tree never changes under its name
def _tree_digest(root: Path) -> str:
    return digest(file_digests(root))
