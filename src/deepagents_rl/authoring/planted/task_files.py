"""Writing made tasks to a file, and never over one that came from elsewhere."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from deepagents_rl.authoring.planted.making import KINDS_COLUMN
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import task_to_row
from deepagents_rl.tasks.formats import read_rows
from deepagents_rl.textfiles import write_atomically


def check_replaceable(out: Path) -> None:
    if not out.exists():
        return
    try:
        ours = all(KINDS_COLUMN in row for _, row in read_rows(out))
    except InputError:
        ours = False
    if not ours:
        raise InputError(f"{out} exists, and `darl tasks make` did not write it. Move it, or choose another --out.")


def write_tasks(out: Path, tasks: Sequence[Task]) -> None:
    """A folder source is written relative to the file, so that the two can be moved together."""
    lines = []
    for task in tasks:
        row = task_to_row(task)
        if task.repo and os.path.isabs(task.repo):
            relative = os.path.relpath(task.repo, out.parent.resolve())
            row["repo"] = relative if relative.startswith(".") else f"./{relative}"
        lines.append(json.dumps(row) + "\n")
    write_atomically(out, "".join(lines))
