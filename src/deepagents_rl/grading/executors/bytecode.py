"""Keeping a project's compiled files between runs: compiling them anew can take longer than its tests."""

import hashlib
import marshal
import struct
from collections.abc import Collection
from pathlib import Path

from deepagents_rl.cache import build_once, cache_dir
from deepagents_rl.sandbox import Workspace
from deepagents_rl.tasks.trees import Blob, is_blob, read_blob, scan

MAX_KEPT_BYTES = 64 * 2**20
_CHECKED_HASH = struct.pack("<I", 0b11)
"""The flags of a compiled file that holds its source's hash instead of its time, as those of pytest 9.2 do."""


class Bytecode:
    """The cache of what a task's own code compiled. A file returns only beside the very same source."""

    def __init__(self, workspace: Workspace, key: str) -> None:
        self._places = (workspace.root, workspace.scratch)
        self._name_inside = workspace.inside(workspace.root).encode()
        self._folder = cache_dir() / "bytecode-v1" / key

    @property
    def known(self) -> bool:
        return self._folder.is_dir()

    def keep(self, but: Collection[str]) -> None:
        kept, total = [], 0
        for number, place in enumerate(self._places):
            stamps = scan(place, 500_000).stamps
            for path, (mode, size, *_) in stamps.items():
                folder, marker, name = path.rpartition("__pycache__/")
                source = f"{folder}{name.partition('.')[0]}.py"
                if not (marker and name.endswith(".pyc") and is_blob(mode)) or source not in stamps or source in but:
                    continue
                if (total := total + size + stamps[source][1]) > MAX_KEPT_BYTES:
                    break
                compiled = read_blob(place / path)
                if compiled and compiled.data[:16] == _header(compiled.data, place / source):
                    kept.append((number, path, source, _digest(read_blob(place / source)), compiled.data))
        data = marshal.dumps((self._name_inside, kept))

        def save(draft: Path) -> None:
            (draft / "files").write_bytes(data)

        build_once(self._folder, save)

    def restore(self) -> None:
        """Call before any command has run in the workspace."""
        try:
            name_then, kept = marshal.loads((self._folder / "files").read_bytes())
        except (FileNotFoundError, EOFError, ValueError, TypeError):
            return
        if len(name_then) != len(self._name_inside):  # pytest leaves the old path in code that it has cached
            return
        for number, path, source, source_digest, data in kept:
            place = self._places[number].resolve()
            origin, target = place / source, place / path
            if not origin.is_file() or target.resolve() != target or _digest(read_blob(origin)) != source_digest:
                continue
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(_header(data, origin) + data[16:].replace(name_then, self._name_inside))


def _header(compiled: bytes, source: Path) -> bytes:
    """The header that ties a compiled file to this source. A hash needs no change: the importer checks it."""
    if compiled[4:8] == _CHECKED_HASH:
        return compiled[:16]
    status = source.lstat()
    return compiled[:4] + struct.pack("<III", 0, int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF)


def _digest(blob: Blob | None) -> bytes:
    return hashlib.sha256(blob.data).digest() if blob else b""
