"""Telling whether two machines mean the same task by one id, without sending the task."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from deepagents_rl.grading.service.protocol import Outline, digest_of
from deepagents_rl.records import Task
from deepagents_rl.tasks import source_tree
from deepagents_rl.tasks.identity import file_digests

_DIGEST_LENGTH = 12
_OPTIONAL = (
    *("sdist", "base_commit", "patch", "test_patch", "fail_to_pass", "pass_to_pass"),
    *("test_cmd", "requirements", "image", "eval_script"),
)
"""Compared only where both sides have them: a trainer's copy of a dataset need not say how its tests run."""


class Outliner:
    """Gives each task a digest for each field. A source folder counts by its files, as its path is one machine's."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Task, Outline]] = {}

    def __call__(self, tasks: Iterable[Task]) -> list[Outline]:
        folders: dict[tuple[str, str | None], Outline] = {}
        outlines = []
        for task in tasks:
            outline = self._row(task)
            if task.repo and not task.sdist and os.path.isabs(task.repo):
                if (key := (task.repo, task.base_commit)) not in folders:
                    folders[key] = {"files": _digest_files(source_tree(task))}
                outline = {name: value for name, value in outline.items() if name != "base_commit"} | folders[key]
            outlines.append(outline)
        return outlines

    def _row(self, task: Task) -> Outline:
        known = self._rows.get(task.instance_id)
        if known is None or known[0] is not task:
            fields: dict[str, object] = {"setup_patch": task.setup_patch}
            for name in _OPTIONAL:
                if value := getattr(task, name):
                    fields[name] = sorted(value) if isinstance(value, tuple) else value
            known = task, {name: digest_of(value)[:_DIGEST_LENGTH] for name, value in fields.items()}
            self._rows[task.instance_id] = known
        return known[1]


def differences(ours: Outline, theirs: Outline) -> list[str]:
    """The fields that both sides have, with different content."""
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


@lru_cache(maxsize=1024)  # a source tree never changes under its name
def _digest_files(root: Path) -> str:
    return digest_of(file_digests(root))[:_DIGEST_LENGTH]
