"""The one patch applier. Workspaces, graders and rewards all go through `changes_by`, so they agree on what fits.

git applies the patch to copies of the files that it names, and only those names are read back. So a patch
reaches no other file, even if git reads its headers differently than we do.
"""

import base64
import os
import re
import shutil
import signal
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from deepagents_rl.errors import Fault
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.parsing import FilePatch, PatchError, normalize_patch, patch_bytes, unescape
from deepagents_rl.tasks.trees import MAX_PATH_LENGTH, Blob, folders_above, make_folder, read_blob, remove, write_blob

MAX_PATCH_BYTES = 4 * 2**20
MAX_FILES = 2000
MAX_STAGED_BYTES = 256 * 2**20
MAX_PATH_DEPTH = 64
FOLDER = Blob(stat.S_IFDIR, b"")

_BINARY_HEAD = re.compile(r"^(literal|delta) +\+?(\d+).*\n((?:[A-Za-z].*\n){0,16})", re.MULTILINE)
_DISK_TROUBLE = re.compile(r": (No space left on device|Disk quota exceeded|Input/output error)$", re.MULTILINE)
_HUNK_LINE = re.compile(r"^([ +-].*|)\n(?!\\)", re.MULTILINE)

Reader = Callable[[str], Blob | None]
"""Gives what is at a path of a repository: a file, a link, `FOLDER` or None."""


class Tree:
    """A repository, read on demand, under the changes made so far. A change to None is a deletion."""

    def __init__(self, read: Reader) -> None:
        self.changes: dict[str, Blob | None] = {}
        self._read = read
        self._originals: dict[str, Blob | None] = {}

    def get(self, path: str) -> Blob | None:
        return self.changes[path] if path in self.changes else self._original(path)

    def _original(self, path: str) -> Blob | None:
        if path not in self._originals:
            parent = path.rpartition("/")[0]
            above = self._original(parent) if parent else FOLDER
            self._originals[path] = self._read(path) if above == FOLDER else None
        return self._originals[path]

    def apply(self, files: Sequence[FilePatch]) -> None:
        self.changes |= self.preview(files)

    def preview(self, files: Sequence[FilePatch]) -> dict[str, Blob | None]:
        """The changes that these parts of a patch would make. Raises `PatchError`."""
        return changes_by(files, self.get)


def changes_by(files: Sequence[FilePatch], read: Reader) -> dict[str, Blob | None]:
    """What these parts of a patch would make of each file that they change. Raises `PatchError`.

    It bears line ends that were lost and context that does not match.
    """
    files = [file for file in files if not file.binary or "\nGIT binary patch\n" in file.text]
    if not files:
        return {}
    paths = paths_of(files)
    check_paths(paths)
    before = {path: entry for path in paths if (entry := read(path)) and entry != FOLDER}
    sources = [before.get(file.old_path or "") for file in files]
    if sum(map(_staged_size, files, sources)) > MAX_STAGED_BYTES:
        raise PatchError(f"it would write more than {MAX_STAGED_BYTES >> 20} MiB")
    text = "".join(map(_with_line_ends_of, files, sources))
    with _stage() as stage:
        write_changes(stage, before)
        try:
            apply_patch(stage, text)
        except PatchError:
            apply_patch(stage, text, fuzz=True)
        staged = Tree(lambda path: read_entry(stage, path))
        after = {path: entry for path in paths if (entry := staged.get(path)) and entry != FOLDER}
    changes = {path: after.get(path) for path in paths if after.get(path) != before.get(path)}
    _check_room(changes, read)
    return changes


def _check_room(changes: Mapping[str, Blob | None], read: Reader) -> None:
    """Refuse what git would have refused with the whole repository in view."""
    emptied = {folder for path, entry in changes.items() if entry is None for folder in folders_above(path)}
    for path in (path for path, entry in changes.items() if entry):
        if read(path) == FOLDER and path not in emptied:
            raise PatchError(f"{path} is a folder")
        for folder in folders_above(path):
            above = changes[folder] if folder in changes else read(folder)
            if above not in (None, FOLDER):
                raise PatchError(f"{path} lies under {folder}, which is not a folder")


def apply_patch(folder: Path, text: str, *, fuzz: bool = False) -> None:
    """Have git apply all of a patch in place under `folder`, or none of it. A `.git` there is not consulted.

    With `fuzz`, a hunk whose context does not match may be placed by its changed lines alone.
    """
    data = patch_bytes(normalize_patch(text))
    if not data:
        return
    # Untrusted code may have written the folder's .git, and git runs the filters that a config names.
    outside = {"GIT_DIR": os.devnull}
    options = ["-C0", "--unidiff-zero"] if fuzz else []
    result = git("apply", "--whitespace=nowarn", *options, "-", cwd=folder, stdin=data, env=outside, check=False)
    if result.returncode == 0:
        return
    if -result.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        raise Fault(f"git was stopped while it applied a patch in {folder}. Try again.")
    complaint = result.stderr.decode(errors="replace").strip()
    # The patch's own paths appear in git's messages, so it must not be able to pose as a full disk.
    if (trouble := _DISK_TROUBLE.search(complaint)) and trouble[1] not in unescape(text):
        raise Fault(f"A patch could not be written to {folder}: {trouble[1]}. Free some disk space.")
    raise PatchError("; ".join(line.removeprefix("error: ") for line in complaint.split("\n")[:4])[:500])


def paths_of(files: Iterable[FilePatch]) -> list[str]:
    return list(dict.fromkeys(path for file in files for path in (file.old_path, file.new_path) if path is not None))


def check_paths(paths: Iterable[str]) -> None:
    for path in paths:
        encoded = patch_bytes(path)
        parts = encoded.lower().split(b"/")
        if len(encoded) > MAX_PATH_LENGTH or len(parts) > MAX_PATH_DEPTH or max(map(len, parts)) > 255:
            raise PatchError(f"the path {path[:80]!a} is too long")
        unwritable = b"\0" in encoded or os.fsdecode(encoded) != path
        if unwritable or not {b"", b".", b"..", b".git"}.isdisjoint(parts):
            raise PatchError(f"the path {path[:80]!a} is not a file of the repository")


def read_entry(root: Path, path: str) -> Blob | None:
    """What is at a path. A link there is not followed; `Tree` sees to the folders above."""
    return read_blob(root / path) or FOLDER if os.path.lexists(root / path) else None


def write_changes(root: Path, changes: Mapping[str, Blob | None]) -> None:
    """Make the changes under `root`. Whatever stands in a file's way is replaced, so no link is followed."""
    for path, entry in sorted(changes.items(), key=lambda change: change[1] is not None):
        if entry:
            for folder in folders_above(path):
                make_folder(root / folder)
            write_blob(root / path, entry)
        else:
            remove(root / path)


@contextmanager
def _stage() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="darl-stage-"))
    try:
        yield folder
    finally:
        with suppress(RecursionError):
            shutil.rmtree(folder)
        remove(folder)


def _with_line_ends_of(file: FilePatch, source: Blob | None) -> str:
    """Give back the carriage returns of a CRLF source, which a patch loses when it passes through a text file."""
    head, marker, hunks = file.text.partition("\n@@ ")
    if not source or "\r\n" in hunks or not 0 < source.data.count(b"\r\n") == source.data.count(b"\n"):
        return file.text
    first, newline, rest = hunks.partition("\n")
    return head + marker + first + newline + _HUNK_LINE.sub(lambda line: (line[1] or " ") + "\r\n", rest)


def _staged_size(file: FilePatch, source: Blob | None) -> int:
    """An upper bound on what git holds for one file: a few bytes of binary patch can stand for gigabytes."""
    size = len(file.text) + (len(source.data) if source else 0)
    for kind, declared, lines in _BINARY_HEAD.findall(file.text) if file.binary else ():
        size += int(declared[:18]) if len(declared) <= 18 else MAX_STAGED_BYTES
        if kind == "delta":
            size += _delta_result_size(lines)
    return size


def _delta_result_size(lines: str) -> int:
    """A git delta begins with two numbers in base 128: the sizes of its source and of its result."""
    try:
        packed = b"".join(
            base64.b85decode(line[1:])[: ord(line[0]) - (64 if line[0] <= "Z" else 70)] for line in lines.split()
        )
        sizes = re.match(rb"[\x80-\xff]*[\0-\x7f]([\x80-\xff]*[\0-\x7f])", zlib.decompressobj().decompress(packed, 20))
    except (ValueError, zlib.error):
        sizes = None
    if not sizes:
        raise PatchError("its binary data is corrupt")
    return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(sizes[1]))
