"""Listing, reading, writing and removing files in a tree that untrusted code may have shaped.

Nothing here follows a symlink, opens a special file or writes through a hard link.
"""

import errno
import os
import stat
import subprocess
from collections.abc import Container, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from deepagents_rl.errors import Fault

FILE, PROGRAM, SYMLINK = 0o100644, 0o100755, 0o120000
MAX_PATH_LENGTH = 700
"""With the workspace's own place in front, a path stays under macOS's 1,024 bytes."""
PATH_ERRORS = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EILSEQ,
    errno.EACCES,
    errno.EPERM,
)
"""What an odd path or a reshaped tree can cause. Any other error is trouble with the machine."""

Stamp = tuple[int, int, int, int]
"""Mode, size, inode and ctime. No process can set a ctime, so an equal stamp means an untouched file."""
GONE: Stamp = (0, 0, 0, 0)


class Blob(NamedTuple):
    """A file as git sees it. A symlink's data is its target."""

    mode: int
    data: bytes


class Listing(NamedTuple):
    """What a scan of a tree found, by path."""

    stamps: dict[str, Stamp]
    complete: bool
    """False if the tree has too many entries, or paths that are too long."""


def stamp(status: os.stat_result) -> Stamp:
    return status.st_mode, status.st_size, status.st_ino, status.st_ctime_ns


def is_blob(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def scan(root: Path, max_entries: int = 2**31, closed: Container[str] = (".git",)) -> Listing:
    """Stamp all that is under `root`, and `root` as "". Folders with a name in `closed` are not entered."""
    stamps = {"": stamp(root.lstat())}
    complete = _walk(root, [""], stamps, {}, max_entries, closed, unlock=False)
    return Listing(stamps, complete)


def changes(root: Path, known: Mapping[str, Stamp], max_new: int) -> Listing:
    """The stamps that differ from an earlier scan's, with `GONE` for a path that is no more.

    Only folders whose stamp has changed are listed. One that was locked is opened again.
    """
    found, descriptor = {}, os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for path, (_, _, inode, ctime) in known.items():  # the hot loop of every episode
            try:
                status = os.lstat(path or ".", dir_fd=descriptor)
            except OSError as error:
                if error.errno not in PATH_ERRORS:
                    raise
                found[path] = GONE
                continue
            if status.st_ctime_ns != ctime or status.st_ino != inode:
                found[path] = stamp(status)
    finally:
        os.close(descriptor)
    folders = [path for path, now in found.items() if stat.S_ISDIR(now[0])]
    if all(_is_open_folder(now[0]) for path, now in found.items() if stat.S_ISDIR(known[path][0])):
        return Listing(found, _walk(root, folders, found, known, len(found) + max_new, (".git",), unlock=True))
    # What was seen under a folder that is now a symlink, or locked, means nothing.
    found = {"": stamp(root.lstat())}
    complete = _walk(root, [""], found, {}, len(known) + max_new, (".git",), unlock=True)
    differing = {path: now for path, now in found.items() if known.get(path) != now}
    return Listing(differing | dict.fromkeys(known.keys() - found.keys(), GONE), complete)


def _is_open_folder(mode: int) -> bool:
    return stat.S_ISDIR(mode) and mode & 0o700 == 0o700


def _walk(
    root: Path,
    pending: list[str],
    stamps: dict[str, Stamp],
    skipped: Container[str],
    max_entries: int,
    closed: Container[str],
    *,
    unlock: bool,
) -> bool:
    """Add what is under the pending folders to `stamps`, and say whether that was all of it."""
    complete = True
    while pending:
        folder = pending.pop()
        place, prefix = f"{root}/{folder}", f"{folder}/" if folder else ""
        if unlock and not _is_open_folder(stamps[folder][0]):
            os.chmod(place, 0o755)
        with os.scandir(place) as entries:
            for entry in entries:
                if (path := prefix + entry.name) in skipped:
                    continue
                if len(stamps) > max_entries:
                    return False
                if len(path) > MAX_PATH_LENGTH // 4 and len(os.fsencode(path)) > MAX_PATH_LENGTH:
                    complete = False
                    continue
                stamps[path] = stamp(entry.stat(follow_symlinks=False))
                if entry.is_dir(follow_symlinks=False) and entry.name not in closed:
                    pending.append(path)
    return complete


def read_blob(path: Path, unlock: bool = False) -> Blob | None:
    """None for a folder or a special file."""
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return Blob(SYMLINK, os.readlink(os.fsencode(path)))
    if not stat.S_ISREG(mode):
        return None
    if unlock and not os.access(path, os.R_OK):
        path.chmod(stat.S_IMODE(mode) | 0o400)
    return Blob(PROGRAM if mode & 0o100 else FILE, path.read_bytes())


def write_blob(path: Path, blob: Blob, owner: int | None = None) -> None:
    """Put a new file in the place of whatever is there."""
    remove(path)
    if blob.mode == SYMLINK:
        os.symlink(blob.data, path)
    else:
        with path.open("xb") as file:
            file.write(blob.data)
            os.fchmod(file.fileno(), stat.S_IMODE(blob.mode))
    give(path, owner)


def make_folder(path: Path, owner: int | None = None, mode: int = 0o755) -> None:
    """Make `path` a folder with exactly this mode, whatever the umask is and whatever was there."""
    if path.is_symlink() or not path.is_dir():
        remove(path)
        path.mkdir()
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)
    give(path, owner)


def give(path: Path, owner: int | None) -> None:
    """Hand a file to the user that commands run as. A hard link may be the host's file, and keeps its owner."""
    if owner is not None:
        status = path.lstat()
        if status.st_uid != owner and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
            os.lchown(path, owner, owner)


def remove(path: Path) -> None:
    """Remove a file or a tree, however deep it is and whatever its modes are."""
    try:
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
            return
    except FileNotFoundError:
        return
    # shutil.rmtree recurses, so a deep tree overflows the stack; rm and chmod do not.
    for command in (["rm", "-rf"], ["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
        complaint = subprocess.run([*command, "--", path], stdin=subprocess.DEVNULL, capture_output=True).stderr
        if not os.path.lexists(path):
            return
    raise Fault(f"{path} cannot be removed: {complaint[-300:].decode(errors='replace')}")


def folders_above(path: str) -> list[str]:
    """The folders that lead to a path, outermost first, without the root."""
    return [str(folder) for folder in PurePosixPath(path).parents][-2::-1]
