"""Reading SWE-bench predictions."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from deepagents_rl.errors import InputError
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.records import Task
from deepagents_rl.textfiles import Rows, read_json_rows

MAX_FILE_BYTES = 2**30
MAX_OBJECT_CHARS = 128 * 2**20
"""One object may hold every prediction, and an oversize patch is to be graded, not refused."""


def reference_fixes(tasks: Sequence[Task]) -> list[Submission]:
    for task in tasks:
        if not task.patch.strip():
            raise InputError(f"Task {task.instance_id} has no reference fix in `patch`. Give a file of predictions.")
    return [Submission(task, task.patch) for task in tasks]


def read_predictions(path: Path, tasks: Sequence[Task]) -> list[Submission]:
    """The predictions in JSON Lines, an array, or an object keyed by id, in order. A null patch is an empty one."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than {MAX_FILE_BYTES >> 30} GiB. Split the predictions into several files.")
    by_id = {task.instance_id: task for task in tasks}
    submissions = []
    for where, row in _rows(path):
        instance_id, patch = row.get("instance_id"), row.get("model_patch")
        if isinstance(instance_id, bool) or not isinstance(instance_id, str | int):
            raise InputError(f"{where}: `instance_id` is missing or is not text. Give each prediction its task's id.")
        if "model_patch" not in row or not isinstance(patch, str | None):
            raise InputError(f"{where}: `model_patch` is missing or is not text. Give a diff, or null for no answer.")
        name = str(instance_id).strip()
        if name not in by_id:
            near = get_close_matches(name[:200], by_id, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else "Check --tasks and its split."
            raise InputError(f"{where}: `instance_id` {name[:200]!r} is not among the tasks. {advice}")
        submissions.append(Submission(by_id[name], patch or ""))
    if not submissions:
        raise InputError(f"{path}: holds no prediction. Each needs `instance_id` and `model_patch`.")
    return submissions


def _rows(path: Path) -> Rows:
    for where, row in read_json_rows(path, MAX_OBJECT_CHARS):
        if not all(isinstance(value, dict) for value in row.values()) or not row:
            yield where, row
            continue
        for key, prediction in row.items():
            if str(prediction.setdefault("instance_id", key)).strip() != key.strip():
                raise InputError(f"{where}, key {key!r}: its `instance_id` names another task. Make the two agree.")
            yield f"{where}, key {key!r}", prediction
