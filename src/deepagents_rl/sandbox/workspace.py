"""One episode's copy of a repository."""

import os
import stat
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from deepagents_rl.errors import Fault
from deepagents_rl.records import Task
from deepagents_rl.sandbox.host import byproducts, diffing
from deepagents_rl.sandbox.host.history import add_history
from deepagents_rl.sandbox.host.pool import MAX_NEW_ENTRIES, Slot
from deepagents_rl.sandbox.shell import DEFAULT_MAX_OUTPUT, CommandResult, Shell
from deepagents_rl.tasks.trees import (
    FILE,
    GONE,
    Blob,
    Stamp,
    folders_above,
    give,
    is_blob,
    make_folder,
    read_blob,
    scan,
    write_blob,
)


class Workspace:
    """A private copy of a task's repository: its files, which are always on the host, and a `Shell` to run commands.

    Paths are relative to the repository. Its `.git` appears with the first command.
    """

    def __init__(self, task: Task, slot: Slot, shell: Shell | None) -> None:
        self.task = task
        self.lock = threading.RLock()
        """Held while a command runs. Whoever checks a path and then opens it holds it too."""
        self._slot, self._shell = slot, shell
        self._has_run = False
        self._written: set[str] = set()

    @property
    def root(self) -> Path:
        """The repository on the host. After a command, anything in it may be a symlink or a FIFO."""
        return self._slot.repo

    @property
    def scratch(self) -> Path:
        """A private folder outside the diff, which commands know as $TMPDIR."""
        return self._slot.scratch

    @property
    def can_execute(self) -> bool:
        """Whether `run` works. `Sandbox.can_run` says whether it also has the task's packages."""
        return self._shell is not None

    def inside(self, path: Path) -> str:
        """The name by which commands know a path under `root` or `scratch`."""
        return self._shell.inside(path) if self._shell else str(path)

    def import_path(self) -> dict[str, str]:
        """An `env` for `run` in which the project can be imported, though it is not installed."""
        folders = [self.root / name for name in ("src", "") if os.path.isdir(self.root / name)]
        return {"PYTHONPATH": ":".join(map(self.inside, folders))}

    def original(self, path: str) -> bytes | None:
        """A file as it was at the start."""
        return self._slot.baseline.read(path)

    def files(self) -> list[str]:
        """The files and symlinks that are there now, sorted, without litter, environments and build folders."""
        with self.lock:
            changed = self._slot.changes().stamps
            kept = [path for path, found in self._slot.stamps.items() if path not in changed and is_blob(found[0])]
            meant, made = self._present(changed)
            return sorted([*kept, *meant, *made])

    def write(self, path: str, data: bytes) -> None:
        """Create or replace a file. Whatever stands in its way is replaced too, so no symlink is followed."""
        if not {"", ".", ".."}.isdisjoint(path.split("/")):
            raise ValueError(f"{path!r} is not a plain path inside the repository")
        with self.lock:
            self._slot.open_doors()
            for folder in folders_above(path):
                make_folder(self.root / folder, self._slot.owner)
            place = self.root / path
            executable = not place.is_symlink() and place.is_file() and place.stat().st_mode & 0o100
            write_blob(place, Blob(FILE | 0o111 if executable else FILE, data), self._slot.owner)
            self._written.add(path)

    def diff(self) -> str:
        """The patch from the start to now, without the by-products of commands, or `OVERSIZE_PATCH`."""
        with self.lock:
            stamps, baseline = self._slot.changes(max_new=sys.maxsize).stamps, self._slot.baseline
            meant, made = self._present(stamps)
            sizes = {path: stamps[path][1] for path in made - diffing.ignored(baseline.source.root, made)}
            before = {path: blob for path in sorted(stamps) if (blob := baseline.blob(path))}
            meant |= byproducts.moved(sizes, {path: blob for path, blob in before.items() if path not in meant})
            if sum(stamps[path][1] for path in meant) > baseline.source.size + diffing.MAX_CHANGED_BYTES:
                return diffing.OVERSIZE_PATCH
            after = self._blobs(meant)
            for path in [path for path, blob in after.items() if before.get(path) == blob]:
                del before[path], after[path]
            rest = {path: size for path, size in sizes.items() if path not in meant}
            extra = self._blobs(byproducts.worth_keeping(rest, after.values(), baseline.folders) if rest else ())
            patch = diffing.make_patch(before, after | extra)
            return diffing.make_patch(before, after) if extra and patch == diffing.OVERSIZE_PATCH else patch

    def run(
        self,
        command: str,
        *,
        timeout_s: float | None = None,
        env: Mapping[str, str] | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> CommandResult:
        """Run a bash command at the repository's root, confined, in the task's Python environment.

        Output past `max_output` bytes loses its middle. A limit that the command hits is in the result;
        only trouble of ours raises `Fault`.
        """
        if self._shell is None:
            raise Fault("No command can run, as no sandbox works on this machine. Run `darl doctor` to see why.")
        with self.lock:
            if not self._has_run:
                self._hand_over()
                add_history(self._slot)
                self._has_run = True
            result = self._shell.run(command, timeout_s, env or {}, max_output)
            if result.limit != "disk":
                self._slot.require_room()
            return result

    def _present(self, changed: Mapping[str, Stamp]) -> tuple[set[str], set[str]]:
        """The changed files that are there: those that are old or that `write` made, and those that commands made."""
        present = {path for path, found in changed.items() if self._counts(path, found[0])}
        baseline = self._slot.baseline
        made = {path for path in present - self._written if self._has_run and not baseline.has(path)}
        return present - made, set(byproducts.outside_products(made, baseline.folders))

    def _blobs(self, paths: Iterable[str]) -> dict[str, Blob]:
        return {path: blob for path in sorted(paths) if (blob := read_blob(self.root / path, unlock=True))}

    def _counts(self, path: str, mode: int) -> bool:
        if stat.S_ISLNK(mode) and ".gitmodules" in path.lower().split("/"):  # git stores no such link
            return False
        return is_blob(mode) and (self._slot.baseline.has(path) or not byproducts.is_litter(path))

    def _hand_over(self) -> None:
        """Let commands change what the host has written under `root` and `scratch`."""
        slot = self._slot
        if slot.owner is None:
            return
        for path, found in slot.changes().stamps.items():
            if found != GONE:
                give(slot.repo / path, slot.owner)
        written = scan(slot.scratch, MAX_NEW_ENTRIES, closed=slot.mount_points).stamps
        for path in written.keys() - {"", *slot.mount_points}:
            give(slot.scratch / path, slot.owner)
