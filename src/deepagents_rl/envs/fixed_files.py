"""The files that a reference fix touches, as text that a model can be shown and can rewrite with no workspace."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass

from deepagents_rl.envs.changes import Change, changes_of, reference_changes
from deepagents_rl.envs.likeness import change_likeness
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks.diffs import make_patch
from deepagents_rl.tasks.patches import PatchError, patch_bytes


@dataclass(frozen=True)
class FixedFile:
    """A file that does not exist, before or after, is empty text."""

    path: str
    before: str
    after: str
    encoding: str = "utf-8"

    def encode(self, text: str) -> bytes:
        return text.encode(self.encoding, errors="backslashreplace")

    def stored(self, text: str) -> str | None:
        """A text of this file in the form that patches take."""
        return self.encode(text).decode(errors="surrogateescape") if text else None


def fixed_files(task: Task, listed: Mapping[str, str] | None = None) -> tuple[FixedFile, ...]:
    """The text files that the task's fix changes, read from `listed` or else from the task's source."""
    try:
        changes = (
            changes_of(task.patch, lambda path: patch_bytes(listed[path]) if path in listed else None)
            if listed
            else reference_changes(task)
        )
    except PatchError as error:
        raise InputError(
            f"{task.instance_id}: the fix does not apply to the files that the row lists ({error}). Remove the row."
        ) from error
    return tuple(_decoded(change) for change in changes if (change.before or "") != (change.after or ""))


def likeness_to_fix(edits: Mapping[FixedFile, str]) -> float:
    """How like the reference fix these new texts are. `edits` holds every file of the fix."""
    return change_likeness(
        [Change(file.path, file.before, text) for file, text in edits.items()],
        [Change(file.path, file.before, file.after) for file in edits],
    )


def diff_files(edits: Mapping[FixedFile, str]) -> str:
    """The patch that gives each file its new text. A file that is left empty is deleted."""
    return "".join(make_patch(file.path, file.stored(file.before), file.stored(text)) for file, text in edits.items())


def _decoded(change: Change) -> FixedFile:
    path, before, after = change.path, patch_bytes(change.before or ""), patch_bytes(change.after or "")
    marked = before.startswith(codecs.BOM_UTF8) and after.startswith(codecs.BOM_UTF8)
    encoding = "utf-8-sig" if marked else "utf-8"
    try:
        return FixedFile(path, before.decode(encoding), after.decode(encoding), encoding)
    except UnicodeDecodeError:  # Latin-1 gives back any bytes
        return FixedFile(path, before.decode("latin-1"), after.decode("latin-1"), "latin-1")
