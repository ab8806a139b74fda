"""The model's commands in a container of the task's image, kept in step with the workspace on the host.

The host's copy of the repository is the one that the file tools and the diff see. What they changed goes into the
container before a command, and what the command changed comes back after it. Nothing of the host is mounted.
"""

import io
import os
import stat
import tarfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import Fault
from deepagents_rl.records import Task
from deepagents_rl.sandbox.container.container import CHORE_TIMEOUT_S, KILLED, Container, Execution, open_container
from deepagents_rl.sandbox.container.copy_removal import CACHES, remove_other_copies
from deepagents_rl.sandbox.container.engine import Limits
from deepagents_rl.sandbox.container.images import Images
from deepagents_rl.sandbox.container.layout import ACTIVATE, OURS, REPO
from deepagents_rl.sandbox.host.pool import MAX_NEW_ENTRIES, Slot
from deepagents_rl.sandbox.shell import (
    ENVIRONMENT,
    UNUSABLE_COMMAND,
    CommandResult,
    is_usable,
    with_limit_named,
)
from deepagents_rl.tasks.trees import (
    FILE,
    GONE,
    MAX_PATH_LENGTH,
    PROGRAM,
    SYMLINK,
    Blob,
    Stamp,
    make_folder,
    remove,
    scan,
    write_blob,
)

NOBODY = 65534
"""Commands run as this user, so they cannot break the programs that carry their changes back."""
_LIFETIME_S = 24 * 3600
_MAX_LISTING_BYTES = 256 * 2**20

_CLEAR = f"""
set -e
cd {REPO}
git ls-files -z 2>/dev/null | xargs -0 rm -f -- 2>/dev/null || true
find . '(' -name .git -o -name __pycache__ ')' -prune -print0 | xargs -0 rm -rf --
find . -type d -exec chown {NOBODY}:{NOBODY} {{}} +
mkdir -p /root /tmp && chmod a+rx /root && chmod 1777 /tmp
"""
"""Leaves of the image's repository only what was built there, such as compiled modules."""
_ENTER = f"PATH=/usr/bin:/bin && cd {REPO}"
"""The image's own PATH may lead into the repository, where a command could leave a `tar` of its own."""
_UNPACK = f"{_ENTER} && xargs -0 rm -rf -- < {OURS}/paths && tar -xf {OURS}/files --numeric-owner && rm {OURS}/files"
_LIST = (
    f"{_ENTER} && chmod 755 . && find . -mindepth 1 -name .git -prune -o "
    r"-type d -printf '0 d %P\0' -o '(' -type f -o -type l ')' -printf '%s %i:%C@ %P\0' 2>/dev/null"
)
_PACK = f"{_ENTER} && tar -c --hard-dereference --no-recursion --null --verbatim-files-from -T {OURS}/paths 2>/dev/null"

Listing = dict[str, tuple[int, bytes]]
"""Each path in the container's repository, with its size and a mark that changes whenever it does."""
_FOLDER = (0, b"d")


class ContainerShell:
    """The `Shell` that runs commands in a container, which is made for the first of them."""

    def __init__(self, images: Images, image: str, task: Task, slot: Slot, config: SandboxConfig, cpus: float) -> None:
        self._images, self._image, self._task, self._slot, self._config = images, image, task, slot, config
        self._limits = Limits(
            memory=config.memory_mb * 2**20,
            cpus=cpus,
            processes=config.max_processes,
            file_size=config.disk_mb * 2**18,
            lifetime_s=_LIFETIME_S,
        )
        self._stack = ExitStack()
        self._container: Container | None = None
        self._running = self._interrupted = False
        self._max_size = 0
        self._env: dict[str, str] = {}
        self._on_host: dict[str, Stamp] = {}
        self._inside: Listing = {}

    def close(self) -> None:
        self._container = None
        self._stack.close()

    def inside(self, path: Path) -> str:
        return f"/{path.relative_to(self._slot.root)}"

    def interrupt(self) -> None:
        if self._running:
            self._interrupted = True
            if container := self._container:
                container.stop()

    def run(self, command: str, timeout_s: float | None, env: Mapping[str, str], max_output: int) -> CommandResult:
        if not is_usable(script := command.encode(errors="replace")):
            return UNUSABLE_COMMAND
        timeout_s = timeout_s or self._config.command_timeout_s
        self._running, self._interrupted = True, False
        try:
            result, limit, kept = self._run(script.decode(), timeout_s, env)
        except BaseException:
            self.close()  # the two copies may be out of step
            raise
        finally:
            self._running = False
        data, half = result.data, max(max_output // 2, 1)
        if (lost := len(data) - 2 * half) > 0:
            data = data[:half] + f"\n[... {lost} bytes cut ...]\n".encode() + data[-half:]
        output = data.decode(errors="replace")
        if not kept:
            output += "\n[The command wrote too much, so its changes to files were undone.]"
        return CommandResult(
            output=with_limit_named(output, limit, timeout_s),
            exit_code=124 if limit == "time" else KILLED if limit else result.exit_code,
            truncated=lost > 0,
            seconds=result.seconds,
            limit=limit,
        )

    def _run(self, command: str, timeout_s: float, env: Mapping[str, str]) -> tuple[Execution, str | None, bool]:
        """Also gives the limit that the command hit, and whether its changes were kept."""
        container = self._container or self._open()
        self._send_changes(container)
        self._check_not_interrupted()
        argv, user = ["/bin/bash", "-c", command, "bash"], f"{NOBODY}:{NOBODY}"
        result = container.execute(argv, REPO, timeout_s, self._env | dict(env), user=user, max_size=self._max_size)
        starved = result.exit_code == KILLED and not result.limit and container.ran_out_of_memory()
        container.stop()  # with whatever the command left running
        self._check_not_interrupted()
        if result.limit == "disk" or container.size() > self._max_size or not self._fetch_changes(container):
            self.close()
            return result, "disk", False
        return result, "memory" if starved else result.limit, True

    def _check_not_interrupted(self) -> None:
        if self._interrupted:
            raise Fault("The command was interrupted.")

    def _open(self) -> Container:
        container = self._stack.enter_context(open_container(self._images, self._image, self._limits, CACHES))
        # Activating takes a second, and conda itself may depend on a copy of the project that is about to go.
        variables = container.chore(f"{{ {ACTIVATE}; }} >/dev/null 2>&1; env -0").decode(errors="replace")
        self._env = dict(pair.split("=", 1) for pair in variables.split("\0") if "=" in pair)
        self._env |= ENVIRONMENT | {"HOME": "/tmp", "TMPDIR": "/tmp"}
        container.chore(f"{_CLEAR}set +e\n{remove_other_copies(self._task)}\ntrue")
        self._on_host = self._slot.changes().stamps
        self._send(container, scan(self._slot.repo, closed=()).stamps.keys() - {""}, replaced=())
        self._max_size = container.size() + self._config.disk_mb * 2**20
        self._container = container
        return container

    def _send_changes(self, container: Container) -> None:
        now = self._slot.changes().stamps
        paths = {path for path in now.keys() | self._on_host.keys() if now.get(path) != self._on_host.get(path)}
        if paths := paths - {"", ".git"}:
            present = [path for path in paths if now.get(path, GONE) != GONE]
            folders = {path for path in present if stat.S_ISDIR(now[path][0]) and self._inside.get(path) == _FOLDER}
            self._send(container, present, replaced=paths - folders)
        self._on_host = now

    def _send(self, container: Container, paths: Iterable[str], replaced: Iterable[str]) -> None:
        files = io.BytesIO()
        with tarfile.open(fileobj=files, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path in sorted(paths):
                archive.add(self._slot.repo / path, path, recursive=False, filter=_owned_by_nobody)
        container.bring({"paths": _joined(replaced), "files": files.getvalue()})
        self._inside = _parsed(container.chore(f"{_UNPACK} && {_LIST}", _MAX_LISTING_BYTES))

    def _fetch_changes(self, container: Container) -> bool:
        """Make the host's copy as the command left the container's. False, and no change, if that is too much."""
        container.start()
        listing = container.execute(["/bin/bash", "-c", _LIST], "/", CHORE_TIMEOUT_S, {}, max_output=_MAX_LISTING_BYTES)
        if listing.exit_code:
            return False
        before, now = self._inside, _parsed(listing.data)
        changed = sorted(path for path, entry in now.items() if before.get(path) != entry)
        if (
            len(now) > len(before) + MAX_NEW_ENTRIES
            or sum(now[path][0] for path in changed) > self._limits.file_size
            or any(len(os.fsencode(path)) > MAX_PATH_LENGTH for path in changed)
        ):
            return False
        for path in sorted(before.keys() - now.keys()):
            if self._is_real_folder(os.path.dirname(path)):
                remove(self._slot.repo / path)
        if changed:
            container.bring({"paths": _joined(changed)})
            self._unpack(container.chore(_PACK, self._limits.file_size + 4096 * len(now) + 2**20), changed)
        self._inside, self._on_host = now, self._slot.changes().stamps
        return True

    def _is_real_folder(self, path: str) -> bool:
        """Whether it is a folder on the host, reached through no symlink."""
        place = self._slot.repo.resolve() / path
        return os.path.realpath(place) == str(place) and place.is_dir()

    def _unpack(self, packed: bytes, paths: list[str]) -> None:
        root, owner, wanted = self._slot.repo, self._slot.owner, set(paths)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                parts = member.name.split("/")
                if member.name not in wanted or not {"", ".", "..", ".git"}.isdisjoint(map(str.lower, parts)):
                    continue
                for depth in range(1, len(parts) + member.isdir()):
                    make_folder(root.joinpath(*parts[:depth]), owner)
                if member.issym():
                    write_blob(root / member.name, Blob(SYMLINK, os.fsencode(member.linkname)), owner)
                elif member.isfile() and (content := archive.extractfile(member)):
                    mode = PROGRAM if member.mode & stat.S_IXUSR else FILE
                    write_blob(root / member.name, Blob(mode, content.read()), owner)


def _owned_by_nobody(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = NOBODY
    return member


def _joined(paths: Iterable[str]) -> bytes:
    """A folder comes before its content, so a symlink in a folder's place is gone before a path leads through it."""
    return b"".join(os.fsencode(path) + b"\0" for path in sorted(paths))


def _parsed(listing: bytes) -> Listing:
    entries = (entry.split(b" ", 2) for entry in listing.split(b"\0") if entry)
    return {os.fsdecode(path): (int(size), mark) for size, mark, path in entries}
