"""Listing, reading, writing and removing files in a tree that untrusted code may have shaped.

Nothing here follows a symlink, opens a special file or writes through a hard link.
"""

import os
import stat
import subprocess
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from deepagents_rl.errors import Fault

FILE, PROGRAM, SYMLINK = 0o100644, 0o100755, 0o120000
MAX_PATH_LENGTH = 700
"""With the workspace's own place in front, a path stays under macOS's 1,024 bytes."""

Stamp = tuple[int, int, int, int]
"""Mode, size, inode and ctime. No process can set a ctime, so an equal stamp means an untouched file."""


class Blob(NamedTuple):
    """A file as git sees it. A symlink's data is its target."""

    mode: int
    data: bytes


class Listing(NamedTuple):
    stamps: dict[str, Stamp]
    complete: bool
    """False if the tree has too many entries, or paths that are too long."""


def stamp(status: os.stat_result) -> Stamp:
    return status.st_mode, status.st_size, status.st_ino, status.st_ctime_ns


def is_blob(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def scan(root: Path, max_entries: int = 2**31, closed: Container[str] = (".git",), unlock: bool = False) -> Listing:
    """Stamp all that is under `root`, and `root` as "". Folders with a name in `closed` are not entered.

    `unlock` gives a folder back its owner's permissions if they were taken away.
    """
    stamps = {"": stamp(root.lstat())}
    pending, complete = [""], True
    while pending:
        folder = pending.pop()
        place, prefix = f"{root}/{folder}", f"{folder}/" if folder else ""
        if unlock and stamps[folder][0] & 0o700 != 0o700:
            os.chmod(place, 0o755)
        with os.scandir(place) as entries:
            for entry in entries:
                path = prefix + entry.name
                if len(stamps) > max_entries:
                    return Listing(stamps, False)
                if len(path) > MAX_PATH_LENGTH // 4 and len(os.fsencode(path)) > MAX_PATH_LENGTH:
                    complete = False
                    continue
                stamps[path] = stamp(entry.stat(follow_symlinks=False))
                if entry.is_dir(follow_symlinks=False) and entry.name not in closed:
                    pending.append(path)
    return Listing(stamps, complete)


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
