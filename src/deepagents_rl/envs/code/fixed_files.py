"""The files that a reference fix touches, as text that a model can be shown and can rewrite with no workspace."""

from collections.abc import Mapping
from dataclasses import dataclass

from deepagents_rl.envs.code.changes import FileChange, changes_of, reference_changes
from deepagents_rl.envs.code.similarity import change_similarity
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks.patches.parsing import PatchError, patch_bytes
from deepagents_rl.tasks.patches.writing import make_patch
from deepagents_rl.tools.editing import encoding_after


@dataclass(frozen=True)
class FixedFile:
    """A text file before and after the reference fix. Where it does not exist, it is empty."""

    path: str
    before: str
    after: str
    encoding: str = "utf-8"

    def encode(self, text: str) -> bytes:
        return text.encode(encoding_after(self.before, text, self.encoding), errors="backslashreplace")

    def stored(self, text: str) -> str | None:
        """A text of this file in the form that patches take."""
        return self.encode(text).decode(errors="surrogateescape") if text else None


def fixed_files(task: Task, listed: Mapping[str, str] | None = None) -> tuple[FixedFile, ...]:
    """The text files that the task's fix changes, read from `listed` or else from the task's source."""
    try:
        changes = (
            changes_of(task.patch, lambda path: patch_bytes(listed[path]) if path in listed else None, as_utf8=True)
            if listed
            else reference_changes(task)
        )
    except PatchError as error:
        raise InputError(
            f"{task.instance_id}: the fix does not apply to the files that the row lists ({error}). Remove the row."
        ) from error
    return tuple(_without_mark(change) for change in changes if (change.before or "") != (change.after or ""))


def similarity_to_fix(edits: Mapping[FixedFile, str]) -> float:
    """How like the reference fix these new texts are. `edits` holds every file of the fix."""
    return change_similarity(
        [FileChange(file.path, file.before, text) for file, text in edits.items()],
        [FileChange(file.path, file.before, file.after) for file in edits],
    )


def diff_files(edits: Mapping[FixedFile, str]) -> str:
    """The patch that gives each file its new text. A file that is left empty is deleted."""
    return "".join(make_patch(file.path, file.stored(file.before), file.stored(text)) for file, text in edits.items())


def _without_mark(change: FileChange) -> FixedFile:
    before, after = change.before or "", change.after or ""
    if before.startswith("\ufeff") and after.startswith("\ufeff"):
        return FixedFile(change.path, before[1:], after[1:], "utf-8-sig")
    return FixedFile(change.path, before, after, change.encoding)
