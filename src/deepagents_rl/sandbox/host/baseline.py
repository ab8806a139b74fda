"""What a workspace holds at the start: a pristine source, and the few files that a task changes in it."""

import hashlib
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from deepagents_rl.errors import InputError
from deepagents_rl.tasks.patches.applying import FOLDER, changes_by
from deepagents_rl.tasks.patches.parsing import PatchError, parse_patch, patch_bytes
from deepagents_rl.tasks.trees import Blob, folders_above, is_blob, read_blob, scan

_NEVER_COPIED = frozenset({".git", "__pycache__"})
"""Either could hold the code as it was before the bug was planted."""


@dataclass(frozen=True)
class Source:
    """The listing of a cached source, before any task has changed it."""

    root: Path
    files: frozenset[str]
    folders: frozenset[str]
    size: int
    """Bytes that a copy takes on disk, roughly."""

    def blob(self, path: str) -> Blob | None:
        return read_blob(self.root / path) if path in self.files else None


@dataclass(frozen=True)
class Baseline:
    """A source with one task's bug planted: what a workspace starts from, and what its diff is against."""

    source: Source
    changes: Mapping[str, Blob | None]
    """None stands for a file that is left out."""
    folders: frozenset[str]
    key: str
    """Equal for equal `changes`."""

    def blob(self, path: str) -> Blob | None:
        return self.changes[path] if path in self.changes else self.source.blob(path)

    def read(self, path: str) -> bytes | None:
        return blob.data if (blob := self.blob(path)) else None

    def files(self) -> frozenset[str]:
        return frozenset(filter(self.has, self.source.files | self.changes.keys()))

    def has(self, path: str) -> bool:
        return self.changes[path] is not None if path in self.changes else path in self.source.files


@lru_cache(maxsize=16)
def read_source(root: Path) -> Source:
    """List a source. Its folder is named after its content, so the listing never goes stale."""
    listing = scan(root, closed=_NEVER_COPIED)
    if not listing.complete:
        raise InputError(f"{root} has a path that is too long for a workspace. Shorten it in the repository.")
    kept = {path: found for path, found in listing.stamps.items() if path.rpartition("/")[2] not in _NEVER_COPIED}
    return Source(
        root,
        files=frozenset(path for path, found in kept.items() if is_blob(found[0])),
        folders=frozenset(path for path, found in kept.items() if stat.S_ISDIR(found[0])),
        size=sum(found[1] + 2048 for found in kept.values()),
    )


@lru_cache(maxsize=256)
def make_baseline(root: Path, setup_patch: str, left_out: frozenset[str]) -> Baseline:
    """Raises `PatchError` if the patch does not fit the source."""
    source = read_source(root)
    changes = _planted(source, setup_patch) | dict.fromkeys(left_out & source.files)
    added = {folder for path, blob in changes.items() if blob for folder in folders_above(path)}
    key = hashlib.sha256(patch_bytes(repr((setup_patch, sorted(changes))))).hexdigest()[:16]
    return Baseline(source, changes, source.folders if added <= source.folders else source.folders | added, key)


def _planted(source: Source, patch: str) -> dict[str, Blob | None]:
    files = parse_patch(patch)
    if patch.strip() and not files:
        raise PatchError("it is not a unified diff")
    return changes_by(files, lambda path: FOLDER if path in source.folders else source.blob(path))
