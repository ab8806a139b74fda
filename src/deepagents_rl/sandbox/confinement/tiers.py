"""The ways to confine a command. Each says how to start the supervisor, and what the supervisor must do itself."""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.confinement import seccomp
from deepagents_rl.sandbox.confinement.chroot import fill_root
from deepagents_rl.sandbox.confinement.view import SYSTEM_FOLDERS, View
from deepagents_rl.sandbox.host.pool import Slot
from deepagents_rl.tasks.trees import make_folder

REPO, SCRATCH = "/testbed", "/tmp"
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_LIST, _READ = 0b1000, 0b1101
_WRITE = 0b0111_0101_1011_1111
"""Landlock's rights to do anything but make a device or a socket."""


@dataclass(frozen=True)
class Launch:
    """What a tier adds to a command: programs that wrap it, orders for its supervisor, and variables."""

    before_supervisor: list[str] = field(default_factory=list)
    before_shell: list[str] = field(default_factory=list)
    orders: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


class Tier:
    """One way to confine commands. This base confines nothing: it leaves the limits and the clean environment."""

    name = "unconfined"
    means = "limits only"
    own_user = False
    """Commands run as a user that only their workspace has."""
    own_root = False
    """Commands find the workspace at /testbed and /tmp."""

    def launch(self, slot: Slot, view: View) -> Launch:
        return Launch()


class Bubblewrap(Tier):
    """New namespaces of every kind. The supervisor is their process 1."""

    name = "bubblewrap"
    own_root = True

    def __init__(self, own_user: bool) -> None:
        self.own_user = own_user
        self.means = "namespaces, seccomp" + ", a user for each workspace" * own_user

    def launch(self, slot: Slot, view: View) -> Launch:
        if not (program := shutil.which("bwrap")):
            raise Fault("bwrap is not installed")
        command = [program, "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
        command += ["--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
        if self.own_user:  # the kernel holds root to no limit on processes, so the supervisor changes user
            command += [word for name in ("SETUID", "SETGID", "DAC_OVERRIDE") for word in ("--cap-add", f"CAP_{name}")]
        else:
            command.append("--unshare-user")
        command += ["--proc", "/proc", "--dev", "/dev", "--bind", str(slot.scratch), "/dev/shm"]
        command += ["--bind", str(slot.repo), REPO, "--bind", str(slot.scratch), SCRATCH]
        # An interpreter under /tmp gets a mount of its own, which no command can swap for a symlink.
        covers = sorted({place.parts[2] for place in view.python if place.is_relative_to(SCRATCH)})
        for name in covers:
            make_folder(slot.scratch / name)
            command += ["--tmpfs", f"{SCRATCH}/{name}"]
        user = slot.owner or os.getuid()
        (accounts := slot.folder / "passwd").write_text(f"agent:x:{user}:{user}::{SCRATCH}:/bin/bash\n")
        accounts.chmod(0o644)
        command += [*_mounts(view), "--ro-bind", str(accounts), "/etc/passwd"]
        for place in (*(f"{SCRATCH}/{name}" for name in covers), "/dev", "/"):
            command += ["--remount-ro", place]
        orders = {"user": slot.owner, "seccomp": seccomp.program(own_network=True), "writable": [REPO, SCRATCH]}
        return Launch(before_supervisor=[*command, "--chdir", "/", "--"], orders=orders)


@lru_cache(maxsize=64)
def _mounts(view: View) -> list[str]:
    words, covered = [], []
    for place in sorted({*view.readable, *view.hidden}):  # a folder sorts before what is in it
        if place in view.hidden:
            words += ["--tmpfs", str(place)] if place.is_dir() else ["--ro-bind", os.devnull, str(place)]
            covered += ["--remount-ro", str(place)] if place.is_dir() else []
        elif str(place) in SYSTEM_FOLDERS and place.is_symlink():
            words += ["--symlink", str(place.readlink()), str(place)]
        else:
            words += [word for folder in place.parents[-2::-1] for word in ("--dir", str(folder))]
            words += ["--ro-bind", str(place), str(place)]
    return words + covered + [word for alias, place in view.aliases for word in ("--symlink", str(place), alias)]


class Chroot(Tier):
    """The tier for root without namespaces. Unlike Landlock alone, it lets another user reach a Python under /root."""

    name = "jail"
    own_user = own_root = True

    def __init__(self, landlock: int) -> None:
        self.landlock = landlock
        self.means = f"chroot, {'Landlock, ' * bool(landlock)}seccomp, a user for each workspace"

    def launch(self, slot: Slot, view: View) -> Launch:
        fill_root(slot, view)
        orders: dict[str, Any] = {"user": slot.owner, "chroot": str(slot.root)}
        orders["seccomp"] = seccomp.program(own_network=False)
        if self.landlock:
            orders["landlock"] = (self.landlock, [("/", _READ), *((path, _WRITE) for path in (REPO, SCRATCH, "/dev"))])
        # With no /proc, the loader cannot work out where a relocatable Python keeps its libraries.
        return Launch(orders=orders, env={"LD_ORIGIN_PATH": str((view.path[0] / "python3").resolve().parent)})


class Landlock(Tier):
    """The tier for any user without namespaces. Commands run as that user, with no capabilities."""

    name = "jail"
    means = "Landlock, seccomp"

    def __init__(self, abi: int) -> None:
        self.abi = abi

    def launch(self, slot: Slot, view: View) -> Launch:
        if self.abi < 3:  # before it, any file of the user's could be truncated
            raise Fault("the kernel has no Landlock, or one older than Linux 6.2's")
        rules = [*_read_rules(view), *((str(path), _WRITE) for path in (slot.repo, slot.scratch, *_DEVICES))]
        filter_ = seccomp.program(own_network=False, landlock_alone=self.abi)
        return Launch(orders={"seccomp": filter_, "landlock": (self.abi, rules)})


@lru_cache(maxsize=64)
def _read_rules(view: View) -> list[tuple[str, int]]:
    places = sorted({place.resolve() for place in view.readable})
    rules = [(str(place), _LIST) for place in places if place.is_dir()]
    rules += [(str(piece), _READ) for place in places for piece in view.pieces(place)]
    return rules + [(path, _READ) for path in ("/etc/passwd", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat")]


class Seatbelt(Tier):
    """macOS's sandbox."""

    name = "seatbelt"
    means = "sandbox-exec"

    def launch(self, slot: Slot, view: View) -> Launch:
        return Launch(before_shell=["/usr/bin/sandbox-exec", "-p", seatbelt_profile(view, slot.repo, slot.scratch)])


def seatbelt_profile(view: View, *writable: Path) -> str:
    """Everything is denied, the network included, unless a rule allows it. The last rule that fits wins."""

    def rule(verb: str, operations: str, place: Path | str, kind: str = "subpath") -> str:
        return f"({verb} {operations} ({kind} {json.dumps(os.path.realpath(place), ensure_ascii=False)}))"

    system = ("/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes", "/private/var/db/timezone")
    tools = (
        "/Library/Developer/CommandLineTools",
        "/Applications/Xcode.app",
        "/private/var/select",
        "/opt/homebrew/Cellar",
    )
    lines = [
        "(version 1)",
        "(deny default)",
        "(allow process-fork process-exec file-read-metadata ipc-posix-sem)",
        "(allow signal process-info* (target same-sandbox))",
        # Not all of sysctl: kern.procargs2 gives another process's environment.
        '(allow sysctl-read (sysctl-name-prefix "hw." "machdep.cpu." "kern.os") (sysctl-name "kern.hostname"'
        ' "kern.version" "kern.argmax" "kern.maxfilesperproc" "kern.usrstack64"))',
        '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
        '(allow file-read* (literal "/"))',
        *(rule("allow", "file-read*", place) for place in (*system, *tools)),
        *(rule("allow", "file-read* file-write-data", device) for device in (*_DEVICES, "/dev/fd")),
    ]
    for place in sorted({*view.readable, *view.hidden}, key=os.path.realpath):
        lines.append(
            rule("deny", "file-read-data", place)
            if place in view.hidden
            else rule("allow", "file-read* file-read-data", place)
        )
    for place in writable:
        lines.append(rule("allow", "file-read* file-read-data file-write*", place))
        lines.append(rule("deny", "file-write-unlink", place, "literal"))
    return "\n".join([*lines, "(deny file-write-flags)"])


def landlock_abi() -> int:
    """0 if there is none, or only the first, which forbids moving a file to another folder."""
    abi: int = ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), ctypes.c_long(1))
    return abi if abi >= 2 else 0


def candidates(setting: str) -> Iterator[Tier]:
    """The tiers to try for `sandbox.tier`, strongest first."""
    tiers: list[Tier] = []
    if setting == "unconfined":
        tiers = [Tier()]
    elif sys.platform == "darwin":
        tiers = [Seatbelt()]
    elif os.geteuid() == 0:
        tiers = [
            Bubblewrap(own_user=True),
            Bubblewrap(own_user=False),
            Chroot(landlock_abi()),
            Landlock(landlock_abi()),
        ]
    else:
        tiers = [Bubblewrap(own_user=False), Landlock(landlock_abi())]
    return (tier for tier in tiers if setting in ("auto", tier.name))
