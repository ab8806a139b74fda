"""A task's pristine files, from whichever kind of source it names."""

import os
from pathlib import Path

from deepagents_rl.cache import cache_dir
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import fields
from deepagents_rl.tasks.folders import folder_tree
from deepagents_rl.tasks.repositories import local_commit_tree, remote_commit_tree

_pinned: dict[tuple[Path, str | None, str | None, str | None], Path] = {}


def source_tree(task: Task) -> Path:
    """A cached folder with the task's files before `setup_patch`, and no `.git`. Never write in it.

    The folder's name is a digest, which changes when the content does.
    """
    trees = cache_dir() / "sources-v1"
    if task.repo and not task.sdist and not task.base_commit and os.path.isabs(task.repo):
        return folder_tree(_folder(task.repo, task), trees)
    key = (trees, task.sdist, task.repo, task.base_commit)
    if key not in _pinned or not _pinned[key].is_dir():
        _pinned[key] = _fetch(task, trees)
    return _pinned[key]


def _fetch(task: Task, trees: Path) -> Path:
    try:
        revision = fields.revision(task.base_commit or "HEAD")
        if task.sdist:
            fields.release(task.sdist)
    except ValueError as error:
        raise InputError(f"Task {task.instance_id}: {error}") from error
    if task.sdist:
        from deepagents_rl.tasks.releases import release_tree

        return release_tree(task.sdist, trees)
    if not task.repo:
        raise InputError(f"Task {task.instance_id} names no source. Give it a repo or an sdist.")
    if url := fields.git_url(task.repo):
        return remote_commit_tree(url, revision, trees)
    return local_commit_tree(_folder(task.repo, task), revision, trees)


def _folder(repo: str, task: Task) -> Path:
    if not os.path.isabs(repo) or not os.path.isdir(repo):
        raise InputError(
            f"Task {task.instance_id}: {fields.without_password(repo)!r} is not a folder, a git URL or owner/name. "
            "Correct its repo."
        )
    return Path(repo)
