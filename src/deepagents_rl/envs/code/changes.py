"""A patch as whole files before and after, which is what tells a change of code from one of comments."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from deepagents_rl.envs.code.symbols import changed_functions, outline
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import source_tree
from deepagents_rl.tasks.patches.applying import changes_by, check_paths, paths_of
from deepagents_rl.tasks.patches.parsing import FilePatch, PatchError, parse_patch
from deepagents_rl.tasks.trees import FILE, Blob
from deepagents_rl.tools.editing import decode

_LINK_OR_SUBMODULE = re.compile(r"^(?:index|new|old|deleted) .* 1[26]0000$", re.MULTILINE)


class FileChange(NamedTuple):
    """One text file. A side is None where the file does not exist; a renamed file keeps its old `path`."""

    path: str
    before: str | None
    after: str | None
    encoding: str = "utf-8"
    """How the file is stored. A byte-order mark is part of the text."""

    @property
    def is_python(self) -> bool:
        return self.path.endswith((".py", ".pyi"))

    @property
    def functions(self) -> set[str] | None:
        """The functions whose code changed, and `MODULE`. None unless both sides are Python."""
        return changed_functions(self.before or "", self.after or "") if self.is_python else None

    @property
    def breaks_syntax(self) -> bool:
        return self.is_python and outline(self.before or "") is not None and outline(self.after or "") is None


def changes_of(patch: str, read: Callable[[str], bytes | None], *, as_utf8: bool = False) -> list[FileChange]:
    """What a patch does to the text files that `read` gives by path. Raises `PatchError` if it does not fit.

    `as_utf8` is for files that a dataset has decoded already, so that what they declare no longer holds.
    """
    changes = []
    for path, before, after in _contents(patch, read):
        (old, was), (new, now) = (_text(content, as_utf8) for content in (before, after))
        changes.append(FileChange(path, old, new, now if was == "utf-8" and (old or "").isascii() else was))
    return changes


def reference_changes(task: Task) -> list[FileChange]:
    """The task's reference fix, from its source with the bug planted. Needs no workspace."""
    if not task.patch.strip():
        return []
    tree, field = source_tree(task), "setup_patch"
    try:
        planted = {path: after for path, _, after in _contents(task.setup_patch, lambda path: _read_file(tree, path))}
        field = "patch"
        return changes_of(task.patch, lambda path: planted.get(path, _read_file(tree, path)))
    except PatchError as error:
        raise InputError(
            f"{task.instance_id}: {field} does not apply to the task's source ({error}). Run `darl tasks check`."
        ) from error


def _contents(patch: str, read: Callable[[str], bytes | None]) -> list[tuple[str, bytes | None, bytes | None]]:
    """Each text file's path, with its bytes before and after."""
    files = [file for file in parse_patch(patch) if _is_text(file)]
    check_paths(paths_of(files))
    before = {path: Blob(FILE, data) for file in files if (path := file.old_path) and (data := read(path)) is not None}
    after = before | changes_by(files, before.get)
    contents = {
        file.path: (file.old_path or file.path, _data(before, file.old_path), _data(after, file.new_path))
        for file in files
    }
    return list(contents.values())


def _data(blobs: Mapping[str, Blob | None], path: str | None) -> bytes | None:
    return blob.data if (blob := blobs.get(path or "")) else None


def _is_text(file: FilePatch) -> bool:
    return not file.binary and not _LINK_OR_SUBMODULE.search(file.text.partition("\n@@")[0])


def _read_file(root: Path, path: str) -> bytes | None:
    file = root / path
    return file.read_bytes() if file.is_file() and file.resolve().is_relative_to(root.resolve()) else None


def _text(content: bytes | None, as_utf8: bool) -> tuple[str | None, str]:
    if content is None:
        return None, "utf-8"
    text, encoding = (content.decode(errors="replace"), "utf-8") if as_utf8 else decode(content)
    return (f"\ufeff{text}", "utf-8") if encoding == "utf-8-sig" else (text, encoding)
