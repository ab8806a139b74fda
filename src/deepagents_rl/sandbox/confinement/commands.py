"""Running commands on the host: each under a supervisor of its own, confined by a tier."""

import marshal
import os
import re
import selectors
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.confinement.tiers import REPO, SCRATCH, Tier
from deepagents_rl.sandbox.confinement.view import View, own_interpreter
from deepagents_rl.sandbox.host.pool import Slot
from deepagents_rl.sandbox.shell import ENVIRONMENT, UNUSABLE_COMMAND, CommandResult, is_usable, with_limit_named

_MAX_OUTPUT_READ = 64 * 2**20
_GRACE_S = 20
_START_SUPERVISOR = (
    "import marshal,sys;code,orders=marshal.loads(sys.stdin.buffer.read(int(sys.argv[1])));exec(code);main(orders)"
)


class HostShell:
    """The `Shell` that runs commands on this machine. `view` is first called for a command, as it may be slow."""

    def __init__(self, config: SandboxConfig, tier: Tier, slot: Slot, view: Callable[[], View]) -> None:
        self._config, self._tier, self._slot, self._view = config, tier, slot, cache(view)
        self._running: _Supervisor | None = None
        self._lock = threading.Lock()

    def inside(self, path: Path) -> str:
        return f"/{path.relative_to(self._slot.root)}" if self._tier.own_root else str(path)

    def interrupt(self) -> None:
        with self._lock:
            if self._running:
                self._running.interrupted = True
                self._running.stop()

    def run(self, command: str, timeout_s: float | None, env: Mapping[str, str], max_output: int) -> CommandResult:
        slot, view = self._slot, self._view()
        timeout_s = timeout_s or self._config.command_timeout_s
        names = {REPO: str(slot.repo), SCRATCH: str(slot.scratch)} if not self._tier.own_root else {}
        names |= {alias: str(place) for alias, place in view.aliases}
        script = (command if self._tier.own_root else _to_host(command, names)).encode(errors="replace")
        if not is_usable(script):
            return UNUSABLE_COMMAND
        slot.open_doors()
        launch, scratch = self._tier.launch(slot, view), self.inside(slot.scratch)
        path = ":".join([*map(str, view.path), "/usr/local/bin", "/usr/bin", "/bin"])
        orders = {
            "argv": [*launch.before_shell, "/bin/bash", "-c", script, "bash"],
            "env": ENVIRONMENT | {"PATH": path, "HOME": scratch, "TMPDIR": scratch} | launch.env | dict(env),
            "cwd": self.inside(slot.repo),
            "timeout_s": timeout_s,
            "memory": self._config.memory_mb * 2**20,
            "processes": self._config.max_processes,
            "file_size": self._config.disk_mb * 2**18,
            "disk": self._config.disk_mb * 2**20,
            "disk_at_start": 3 * slot.baseline.source.size,  # the files and their history
            "free_at_start": slot.free_at_start,
            "writable": [str(slot.repo), str(slot.scratch)],
        } | launch.orders
        started = time.monotonic()
        with _Supervisor(launch.before_supervisor, orders) as supervisor:
            with self._lock:
                self._running = supervisor
            try:
                output, truncated = supervisor.read(max_output, started + timeout_s + _GRACE_S)
            finally:
                with self._lock:
                    self._running = None
        exit_code, limit = supervisor.ending(output)
        for name, place in sorted(names.items(), key=lambda pair: -len(pair[1])):
            output = output.replace(place, name)
        output = with_limit_named(output, limit, timeout_s)
        seconds = time.monotonic() - started
        return CommandResult(output=output, exit_code=exit_code, truncated=truncated, seconds=seconds, limit=limit)


def _to_host(command: str, names: Mapping[str, str]) -> str:
    """Where nothing can be mounted, point /testbed and /tmp in a command at the real folders."""
    plain = {name: place for name, place in names.items() if re.fullmatch(r"[\w./-]+", place)}
    real = {place: place for place in names.values()} | plain  # a real folder may itself be under /tmp
    choices = "|".join(map(re.escape, sorted(real, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./~$)}}*-])(?:{choices})(?![\w.-])", lambda found: real[found[0]], command)


@cache
def _supervisor_code() -> Any:
    return compile(Path(__file__).with_name("supervisor.py").read_bytes(), "supervisor", "exec", optimize=2)


class _Supervisor:
    """Our side of one supervisor process."""

    def __init__(self, wrapper: list[str], orders: dict[str, Any]) -> None:
        self.interrupted = False
        self._limit: str | None = None
        self._report = b""
        with ExitStack() as ours, ExitStack() as theirs:
            (orders_out, self._orders), (self._output, output_in), (self._reports, report_in) = (
                os.pipe(),
                os.pipe(),
                os.pipe(),
            )
            for stack, ends in (
                (ours, (self._orders, self._output, self._reports)),
                (theirs, (orders_out, output_in, report_in)),
            ):
                for end in ends:
                    stack.callback(os.close, end)
            with suppress(OSError):
                os.fchmod(output_in, 0o666)  # so that another user can open /dev/stderr
            self._unsent = marshal.dumps((_supervisor_code(), orders | {"report_fd": report_in}))
            self._process = subprocess.Popen(
                [*wrapper, own_interpreter(), "-I", "-S", "-B", "-c", _START_SUPERVISOR, str(len(self._unsent))],
                stdin=orders_out,
                stdout=output_in,
                stderr=output_in,
                pass_fds=[report_in],
                env={"LC_ALL": "C.UTF-8"} | {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                cwd="/",
                start_new_session=True,  # it must outlive a signal to our group, to clean up
            )
            self._ends = ours.pop_all()

    def __enter__(self) -> "_Supervisor":
        with suppress(BrokenPipeError), open(self._orders, "wb", closefd=False) as pipe:
            pipe.write(self._unsent)
        return self

    def __exit__(self, *_: object) -> None:
        with self._ends:
            self.stop()
            try:
                self._process.wait(_GRACE_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def stop(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._orders, b".")

    def read(self, max_output: int, deadline: float) -> tuple[str, bool]:
        """The start and end of the output, and whether any was lost between them."""
        head, tail, total, half = bytearray(), bytearray(), 0, max(max_output // 2, 1)
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            selector.register(self._reports, selectors.EVENT_READ)
            while selector.get_map():
                # Once the supervisor is gone, take what is in the pipe and wait for nobody who still holds it.
                finished = self._reports not in selector.get_map()
                events = selector.select(0 if finished else deadline - time.monotonic())
                if time.monotonic() > deadline:
                    self._limit = "time"
                    break
                if not events and finished:
                    break
                for key, _ in events:
                    if not (data := os.read(key.fd, 2**16)):
                        selector.unregister(key.fd)
                    elif key.fd == self._reports:
                        self._report += data
                    else:
                        total, room = total + len(data), max(half - len(head), 0)
                        head += data[:room]
                        tail += data[room:]
                        del tail[:-half]
                if total > max(_MAX_OUTPUT_READ, max_output) and not self._limit:
                    self._limit = "output"
                    self.stop()
        lost = total - len(head) - len(tail)
        marker = f"\n[... {'output' if self._limit else f'{lost} bytes'} cut ...]\n".encode() if lost else b""
        return (head + marker + tail).decode(errors="replace"), lost > 0

    def ending(self, output: str) -> tuple[int, str | None]:
        """The exit code, and the limit that ended the command."""
        if self.interrupted:
            raise Fault("The command was interrupted.")
        report = {word: rest for word, _, rest in (line.partition(" ") for line in self._report.decode().splitlines())}
        limit = self._limit or report.get("limit")
        if "failed" in report or ("started" not in report and not limit):
            raise Fault(f"The sandbox could not start a command: {report.get('failed') or output.strip()[-300:]}")
        if limit:
            return 124 if limit == "time" else 137, limit
        return int(report.get("exit", 137)), None
