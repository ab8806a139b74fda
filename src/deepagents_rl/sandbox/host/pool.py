"""A pool of checked-out sources, shared by threads and processes. A slot is reset after use, not made again.

A slot is a folder that is locked while it is lent:

    state           what the slot holds; there only while it is idle and clean
    root/testbed    the repository
    root/tmp        the scratch folder

`root` is also the root of a chroot.
"""

import fcntl
import logging
import marshal
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.confinement.supervisor import free_space
from deepagents_rl.sandbox.host.baseline import Baseline
from deepagents_rl.tasks.trees import Listing, Stamp, changes, folders_above, make_folder, remove, stamp, write_blob

log = logging.getLogger(__name__)

MAX_POOL_BYTES = 4 * 2**30
MAX_SLOTS = 64
MAX_NEW_ENTRIES = 20_000
_LEAST_FREE_BYTES, _LEAST_FREE_FILES = 2**20, 64
_FORMAT = 1
_MTIME = (1_577_836_800, 1_577_836_800)
"""Every file starts with this date, so that `ls -t` does not point at the planted bug."""


class Slot:
    """One checked-out copy of a source, and what it held when the episode began."""

    def __init__(self, folder: Path, baseline: Baseline, owner: int | None) -> None:
        self.folder, self.baseline = folder, baseline
        self.owner = owner
        """The user that commands run as, if it is not ours."""
        self.root = folder / "root"
        self.repo = self.root / "testbed"
        self.scratch = self.root / "tmp"
        self.free_at_start = free_space(str(folder))
        self.stamps: dict[str, Stamp] = {}
        self.mount_points: list[str] = []
        """Names in `scratch` that belong to the chroot, for an interpreter that lives under /tmp."""
        self.chroot_key = ""
        """Stands for what the chroot holds."""

    def changes(self, max_new: int = MAX_NEW_ENTRIES) -> Listing:
        """The paths that are new, gone or touched."""
        make_folder(self.repo, self.owner)
        return changes(self.repo, self.stamps, max_new)

    def require_room(self) -> None:
        """Raise `Fault` if the disk is full: a command that failed for that reason is no mistake of the model's."""
        disk = os.statvfs(self.folder)
        if disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES or (disk.f_files and disk.f_favail < _LEAST_FREE_FILES):
            raise Fault(f"The disk that holds {self.folder.parent} is full. Free some space, or set DARL_CACHE.")

    def open_doors(self) -> None:
        """Undo any chmod of the two folders that every command needs."""
        make_folder(self.repo, self.owner)
        make_folder(self.scratch, mode=0o1777)

    def fill(self) -> None:
        """Make a new slot hold the baseline."""
        make_folder(self.root)
        self.open_doors()
        self._restore(self.baseline.folders | self.baseline.source.files | self.baseline.changes.keys())

    def resume(self) -> bool:
        """Take over an idle slot of the same source. False if its last user did not leave it clean."""
        state = self.folder / "state"
        try:
            version, key, changed, self.stamps, self.mount_points, self.chroot_key = marshal.loads(state.read_bytes())
        except (FileNotFoundError, EOFError, ValueError, TypeError):
            return False
        state.unlink()
        if version != _FORMAT:
            return False
        # A cleaner of temporary files, or a power cut, may have been here since.
        stale = set(self.changes().stamps)
        if key != self.baseline.key:
            stale.update(*([path, *folders_above(path)] for path in (*changed, *self.baseline.changes)))
        self._restore(stale)
        return True

    def reset(self) -> bool:
        """Remove every trace of the episode and mark the slot idle. False if a new slot would be quicker."""
        listing = self.changes()
        if not listing.complete:
            return False
        self._restore(listing.stamps)
        self.open_doors()
        litter = set(os.listdir(self.scratch)).difference(self.mount_points)
        _discard([self.scratch / name for name in litter], self.folder)
        state = (
            _FORMAT,
            self.baseline.key,
            list(self.baseline.changes),
            self.stamps,
            self.mount_points,
            self.chroot_key,
        )
        (self.folder / "state").write_bytes(marshal.dumps(state))
        return True

    def _restore(self, paths: Iterable[str]) -> None:
        """Make these paths as the baseline has them. A folder sorts, and so is made real, before its content."""
        folders, unwanted = set(), []
        for path in sorted(paths):
            self.stamps.pop(path, None)
            parent, place = path.rpartition("/")[0], self.repo / path
            if parent not in self.baseline.folders:
                continue  # it goes with its parent, which may be a symlink by now
            folders.add(parent)
            if blob := self.baseline.blob(path):
                write_blob(place, blob, self.owner)
                self._settle(path)
            elif path in self.baseline.folders:
                make_folder(place, self.owner)
                folders.add(path)
            elif os.path.lexists(place):
                unwanted.append(place)
        _discard(unwanted, self.folder)
        for path in folders:
            self._settle(path)
        if folders:
            self._wait_for_the_clock()

    def _settle(self, path: str) -> None:
        place = f"{self.repo}/{path}"
        os.utime(place, _MTIME, follow_symlinks=False)
        self.stamps[path] = stamp(os.lstat(place))

    def _wait_for_the_clock(self) -> None:
        """A file system's clock moves in ticks, and an edit in the tick of a stamp would go unseen."""
        os.utime(self.folder)
        stamped = self.folder.stat().st_ctime_ns
        for _ in range(2500):
            os.utime(self.folder)
            if self.folder.stat().st_ctime_ns != stamped:
                return
            time.sleep(0.001)


@contextmanager
def lease(pool: Path, baseline: Baseline, layout: str, own_user: bool) -> Iterator[Slot]:
    """Lend a slot that holds the baseline. Slots are shared between tasks of one source and `layout`."""
    pool.mkdir(mode=0o700, parents=True, exist_ok=True)
    kind = f"{baseline.source.root.name}.{layout}.{baseline.source.size}"
    for folder in _candidates(pool, kind, baseline.source.size):
        with _locked(folder) as locked:
            if not locked:
                continue
            owner = int(folder.name.rpartition(".")[2]) if own_user else None
            slot, usable = Slot(folder, baseline, owner), False
            try:
                if not any(folder.iterdir()):
                    slot.fill()
                    usable = True
                elif not (usable := slot.resume()):
                    continue
                yield slot
                return
            finally:
                _give_back(slot, usable)


def _give_back(slot: Slot, usable: bool) -> None:
    """The episode is over and its result stands, so trouble here only costs the slot."""
    try:
        if usable and slot.reset():
            return
    except (OSError, Fault) as error:
        log.debug("%s cannot be reset: %s", slot.folder, error)
    with suppress(OSError, Fault):
        remove(slot.folder)


def _candidates(pool: Path, kind: str, size: int) -> Iterator[Path]:
    yield from (folder for folder in _by_last_use(pool) if folder.name.startswith(f"{kind}."))
    _evict(pool, size)
    while True:  # another process can sweep a new folder away before we lock it
        taken = {name.rpartition(".")[2] for name in os.listdir(pool)}
        if (number := str(_spare_uid())) not in taken:
            (folder := pool / f"{kind}.{number}").mkdir(mode=0o700, exist_ok=True)
            yield folder


def _spare_uid() -> int:
    """A slot's number, which is also its user. A container may map only the first 65,536 ids."""
    with suppress(OSError):
        if Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]:
            return 2**30 + secrets.randbelow(2**28)
    return 20_000 + secrets.randbelow(40_000)


def _by_last_use(pool: Path) -> list[Path]:
    used = {}
    for folder in pool.glob("*.*.*.*"):
        with suppress(FileNotFoundError):
            used[folder] = folder.stat().st_mtime_ns
    return sorted(used, key=used.__getitem__, reverse=True)


def _evict(pool: Path, size: int) -> None:
    """Make room for one more slot, and remove what crashed runs left."""
    count = 1
    for folder in _by_last_use(pool):
        its_size = int(folder.name.split(".")[-2])
        if count >= MAX_SLOTS or size + its_size > MAX_POOL_BYTES or not (folder / "state").exists():
            with _locked(folder) as locked:
                if locked:
                    remove(folder)
                    continue
        count, size = count + 1, size + its_size


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Try to lock a folder. The kernel drops the lock of a process that dies."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        yield False
        return
    try:
        locked = False
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = folder.exists()
        yield locked
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold a copy of the descriptor
        os.close(descriptor)


def _discard(paths: Iterable[Path], beside: Path) -> None:
    """Remove files, and gather folders so that one `rm` takes them all."""
    trash = beside / "trash"
    for number, path in enumerate(paths):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            trash.mkdir(exist_ok=True)
            path.chmod(0o700)
            path.rename(trash / str(number))
    remove(trash)
