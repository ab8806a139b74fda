"""The parent of every command: it confines the command, holds it to its limits, and leaves no process behind.

It runs in a bare interpreter of its own, so our process never runs Python between fork and exec, and a
command ends even if we are killed. Each import costs every command time: it uses little, and none of the package.

Its orders come on stdin, which then stays open: a byte or the end of file there means "stop now".
"""

import _signal  # type: ignore[import-not-found, unused-ignore]
import ctypes
import os
import resource
import select
import sys
import time

LINUX = sys.platform == "linux"
_KILL = 9
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 36, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_RIGHTS_OF_FILES = 0b1100_0000_0000_0111
_POLL_S = 0.1


class Orders:
    """Filled from what `commands.Commands` and the tier send."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    report_fd: int
    timeout_s: float
    memory: int
    processes: int
    file_size: int
    disk: int
    disk_at_start: int
    free_at_start: int
    writable: list[str]
    """The workspace's folders, as the supervisor sees them."""
    user: int | None = None
    chroot: str | None = None
    seccomp: bytes = b""
    landlock: tuple[int, list[tuple[str, int]]] | None = None
    """The ABI, and the rights under each path."""


def main(fields: dict[str, object]) -> None:
    orders = Orders()
    vars(orders).update(fields)
    os.set_inheritable(orders.report_fd, False)
    if LINUX:
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # as process 1, we then get no signal from the command
    free = free_space(orders.writable[0])
    if orders.free_at_start - free > orders.disk // 8 and _holds_too_much(orders):
        orders.file_size = 0  # or commands too short for a poll could add up without end
    child = os.fork()
    if child == 0:
        try:
            _confine(orders)
            os.write(orders.report_fd, b"started\n")
            os.execve(orders.argv[0], orders.argv, orders.env)
        except (OSError, ValueError) as error:
            os.write(orders.report_fd, f"failed {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    try:
        if LINUX:
            _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # keeps the command out of our /proc entry
        ending = _watch(child, woken, orders, free)
    finally:
        _kill_all(child, orders.user)
    os.write(orders.report_fd, f"{ending}\n".encode())
    os._exit(0)


def _call(function: str, *arguments: object) -> int:
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}({arguments[0]}): {os.strerror(ctypes.get_errno())}")
    return result


def _confine(orders: Orders) -> None:
    os.setsid()
    os.umask(0o022)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        _signal.signal(number, _signal.SIG_DFL)
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: orders.file_size,
        resource.RLIMIT_NOFILE: 4096,
        # Ends a spinning process even if the supervisor was killed.
        resource.RLIMIT_CPU: int(orders.timeout_s * (os.cpu_count() or 1)) + 5,
    }
    if LINUX:
        # The kernel counts all of a user's threads, so a shared user needs room for the host's.
        others = 0 if orders.user else int(_read("/proc/loadavg").split()[3].split(b"/")[1]) + 256
        limits |= {resource.RLIMIT_DATA: orders.memory, resource.RLIMIT_NPROC: 2 * orders.processes + others}
        try:  # noqa: SIM105
            os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"1000")  # rather this than the trainer
        except OSError:
            pass
    if orders.chroot:
        os.chroot(orders.chroot)
    os.chdir(orders.cwd)
    if orders.user:
        _become(orders.user)
    if orders.seccomp:
        _call("prctl", _PR_SET_PDEATHSIG, _KILL, 0, 0, 0)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if orders.landlock:
            _landlock(*orders.landlock)
        _call("capset", (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        address = ctypes.cast(ctypes.c_char_p(orders.seccomp), ctypes.c_void_p).value or 0
        _call("prctl", _PR_SET_SECCOMP, 2, (ctypes.c_uint64 * 2)(len(orders.seccomp) // 8, address), 0, 0)
    for kind, value in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (value, value))


def _become(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _landlock(abi: int, rules: list[tuple[str, int]]) -> None:
    known = (1 << (16 if abi >= 5 else 15 if abi >= 3 else 14)) - 1
    scopes = 0b11 if abi >= 6 else 0  # signals and abstract sockets
    ruleset = _call("syscall", _LANDLOCK_CREATE, (ctypes.c_uint64 * 3)(known, 0, scopes), 24, 0)
    add = ctypes.CDLL(None).syscall
    for path, rights in rules:
        try:
            place = os.open(path, os.O_PATH)
        except OSError:
            continue  # what we cannot reach, the command cannot
        rights &= known if os.path.isdir(path) else known & _RIGHTS_OF_FILES
        add(_LANDLOCK_ADD, ruleset, 1, (ctypes.c_uint64 * 2)(rights, place), 0)  # a rule that fails allows nothing
        os.close(place)
    _call("syscall", _LANDLOCK_RESTRICT, ruleset, 0)


def _watch(child: int, woken: int, orders: Orders, free_at_walk: int) -> str:
    """Wait for the command, and say how it ended."""
    now = time.monotonic()
    deadline, next_poll, next_walk = now + orders.timeout_s, now + _POLL_S, now + 2
    while True:
        ready = select.select([0, woken], [], [], max(0, min(deadline, next_poll) - time.monotonic()))[0]
        if 0 in ready:
            return "limit stopped"
        if ready:
            os.read(woken, 4096)
        for _ in range(1000):  # orphans come to us too, and may come faster than we reap them
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == child:
                code = os.waitstatus_to_exitcode(status)
                return f"exit {code if code >= 0 else 128 - code}"
            if pid == 0:
                break
        if (now := time.monotonic()) >= deadline:
            return "limit time"
        if now < next_poll:
            continue
        if LINUX and (limit := _exceeded(orders)):
            return f"limit {limit}"
        # Walking a tree is slow, so it is done seldom unless the disk is filling.
        free = free_space(orders.writable[0])
        if now >= next_walk or free_at_walk - free > orders.disk // 8:
            free_at_walk = free
            if _holds_too_much(orders):
                return "limit disk"
            next_walk = now + max(2, 20 * (time.monotonic() - now))
        next_poll = time.monotonic() + _POLL_S


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(8192)
    except OSError:  # the process has ended
        return b""


def _descendants() -> list[tuple[int, list[bytes]]]:
    """Each process under us, with the fields of its `stat` that follow its name."""
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _read(f"/proc/{name}/stat").rpartition(b")")[2].split()):
            children.setdefault(int(fields[1]), []).append((int(name), fields))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return found


def _exceeded(orders: Orders) -> str | None:
    processes = _descendants()
    if sum(int(fields[17]) for _, fields in processes) > orders.processes:
        return "processes"
    _read_as(orders.user)
    try:
        # Resident size counts a shared page once in each process; the exact figure is slow to read.
        resident = sum(int(fields[21]) for _, fields in processes) * resource.getpagesize()
        if resident > orders.memory:
            exact = [_figure(f"/proc/{pid}/smaps_rollup", b"Pss:") for pid, _ in processes]
            pages = [int(fields[21]) * resource.getpagesize() for _, fields in processes]
            if sum(1024 * share or whole for share, whole in zip(exact, pages, strict=True)) > orders.memory:
                return "memory"
        # This sees what a walk cannot: files that are deleted but open, or in a folder that is locked.
        files = [f"/proc/{pid}/io" for pid, _ in processes]
        written = sum(_figure(io, b"\nwrite_bytes:") - _figure(io, b"cancelled_write_bytes:") for io in files)
        return "disk" if written > orders.disk else None
    finally:
        _read_as(orders.user and 0)


def _read_as(user: int | None) -> None:
    """Without CAP_SYS_PTRACE, even root reads these /proc files only as their owner."""
    if user is not None:
        _call("setfsgid", user)
        _call("setfsuid", user)


def _figure(path: str, label: bytes) -> int:
    return int((_read(path).partition(label)[2].split(None, 1) or [b"0"])[0])


def free_space(folder: str) -> int:
    """Falls with every block and every inode that the folder's file system gives out."""
    status = os.statvfs(folder)
    return status.f_bfree * status.f_frsize + status.f_ffree * 4096


def _holds_too_much(orders: Orders) -> bool:
    room, pending = orders.disk_at_start + orders.disk, list(orders.writable)
    while pending and room >= 0:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    if orders.user in (None, status.st_uid):
                        room -= max(status.st_blocks * 512, 2048)
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
        except OSError:
            continue  # the command is changing the tree
    return room < 0


def _kill_all(child: int, user: int | None) -> None:
    """End the command's processes, wherever they have moved to, and wait until they are gone."""
    if os.getpid() == 1:
        return  # the kernel empties the namespace when we exit
    if not LINUX:
        _kill(-child)
        return
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        if user and os.fork() == 0:  # one signal to all of the user's processes, which no fork can outrun
            try:
                _become(user)
                _kill(-1)
            finally:
                os._exit(0)
        while True:
            for pid, fields in _descendants():
                if int(fields[2]) != os.getpgrp():
                    _kill(-int(fields[2]))
                if pid == child or not user:
                    _kill(pid)
            time.sleep(0.001)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    except ChildProcessError:
        return


def _kill(target: int) -> None:
    try:
        os.kill(target, _KILL)
    except (ProcessLookupError, PermissionError):
        return
