"""One container: its files, and commands in it."""

import base64
import io
import json
import os
import stat
import tarfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime

from docker.errors import APIError, NotFound
from requests import Response

from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.container.engine import ENGINE_ERRORS, Engine, Limits, as_fault
from deepagents_rl.sandbox.container.images import Images
from deepagents_rl.sandbox.container.layout import OURS
from deepagents_rl.tasks.trees import FILE, PROGRAM, SYMLINK, Blob

MAX_OUTPUT_BYTES = 32 * 2**20
CHORE_TIMEOUT_S = 300
DISK_CHECK_EVERY_S = 2.0
KILLED = 137
UNREAD = Blob(stat.S_IFDIR, b"")

_NEITHER_FILE_NOR_LINK = 0x87280000
"""Of the type bits in a file mode as Go writes it."""


@dataclass(frozen=True)
class Execution:
    """How a command in a container went."""

    data: bytes
    """stdout and stderr together."""
    exit_code: int
    seconds: float
    limit: str | None
    """`time`, `output` or `disk`, if we stopped the container for going over one."""

    @property
    def output(self) -> str:
        return self.data.decode(errors="replace")


@contextmanager
def open_container(images: Images, image: str, limits: Limits, hidden: Sequence[str] = ()) -> Iterator["Container"]:
    """A fresh, running container of an image, which is pulled if need be."""
    with images.use(image) as platform, images.engine.created(image, platform, limits, hidden) as identifier:
        container = Container(images.engine, identifier, image)
        try:
            container.start()
            yield container
        finally:
            container.hang_up()


class Container:
    """One container. It runs only while we hold its input open, so it stops when our process dies, however it dies."""

    def __init__(self, engine: Engine, identifier: str, image: str) -> None:
        self._engine, self._api, self._id, self._image = engine, engine.api, identifier, image
        self._input: Response | None = None
        self._stopped = False

    def start(self) -> None:
        """Start it, or start it again with its files as they were."""
        self.hang_up()
        self._stopped = False
        with as_fault(f"start a container of {self._image}"):
            streams = {"stream": 1, "stdin": 1, "stdout": 1}
            self._input = self._engine.request("POST", f"/containers/{self._id}/attach", params=streams, stream=True)
            self._api.start(self._id)

    def stop(self) -> None:
        """End all of its processes. Its files can still be read."""
        self._stopped = True
        with suppress(*ENGINE_ERRORS):  # it may have stopped already
            self._api.kill(self._id)

    def hang_up(self) -> None:
        if self._input is not None:
            self._input.close()

    def read(self, path: str, max_bytes: int) -> Blob | None:
        """What is at a path. A folder, a special file and an oversize one are `UNREAD`."""
        with as_fault(f"read {path} in a container"):
            if not (status := self._stat(path)):
                return None
            if status["mode"] & _NEITHER_FILE_NOR_LINK or status["size"] > max_bytes:
                return UNREAD
            with tarfile.open(fileobj=io.BytesIO(self._archive("GET", path).content)) as archive:
                member = archive.next()
                if member and member.issym():
                    return Blob(SYMLINK, os.fsencode(member.linkname))
                content = archive.extractfile(member) if member and member.isfile() else None
                if not member or not content:
                    return UNREAD
                return Blob(PROGRAM if member.mode & stat.S_IXUSR else FILE, content.read())

    def _stat(self, path: str) -> dict[str, int] | None:
        """Asking for a folder's archive would send all of it."""
        for _ in range(2):
            try:
                status = self._archive("HEAD", path).headers["X-Docker-Container-Path-Stat"]
                return dict(json.loads(base64.b64decode(status)))
            except APIError as error:
                # A lost container gives a 404 too, and a loop of links a 500: only the root tells whose trouble it is.
                self._archive("HEAD", "/")
                if isinstance(error, NotFound):
                    break
        return None

    def _archive(self, method: str, path: str) -> Response:
        return self._engine.request(method, f"/containers/{self._id}/archive", params={"path": os.fsencode(path)})

    def write(self, folder: str, files: Mapping[str, Blob]) -> None:
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path, blob in files.items():
                member = tarfile.TarInfo(path)
                member.mode, member.mtime = stat.S_IMODE(blob.mode), int(time.time())
                if blob.mode == SYMLINK:
                    member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(blob.data)
                else:
                    member.size = len(blob.data)
                archive.addfile(member, io.BytesIO(blob.data))
        with as_fault("copy files into a container"):
            self._api.put_archive(self._id, folder, data.getvalue())

    def bring(self, files: Mapping[str, bytes]) -> None:
        """Write files of our own to `OURS`."""
        self.write("/", {f"{OURS[1:]}/{name}": Blob(FILE, data) for name, data in files.items()})

    def execute(
        self,
        command: Sequence[str],
        folder: str,
        timeout_s: float,
        env: Mapping[str, str],
        *,
        user: str = "root",
        max_output: int = MAX_OUTPUT_BYTES,
        max_size: int | None = None,
    ) -> Execution:
        """Run a command. One that goes over the limit on time, output or `size` takes the container with it."""
        # The engine carries stdout and stderr apart, so a marker in one could overtake the results in the other.
        merged = ["/bin/bash", "-c", 'exec "$@" 2>&1', "-", *command]
        started = time.monotonic()
        with as_fault("run a command"):
            run = self._api.exec_create(self._id, merged, user=user, workdir=folder, environment=dict(env))["Id"]
            with self._watched(timeout_s, max_size) as exceeded:
                output = self._output(run, timeout_s, max_output)
            seconds = time.monotonic() - started
            if len(output) > max_output:
                exceeded.append("output")
                self.stop()
            self._engine.check_open()
            if exceeded:
                return Execution(output, KILLED, seconds, exceeded[0])
            exit_code = self._exit_code(run)
        if exit_code == KILLED and not self._stopped and self._has_had("kill"):
            raise Fault(f"A container of {self._image} was stopped from outside while a command ran. Leave it running.")
        return Execution(output, exit_code, seconds, None)

    def chore(self, script: str, max_output: int = MAX_OUTPUT_BYTES) -> bytes:
        """The output of a bash script of ours, run as root. Raises `Fault` if it fails."""
        result = self.execute(["/bin/bash", "-c", script], "/", CHORE_TIMEOUT_S, {}, max_output=max_output)
        if result.exit_code:
            cause = f"it went over the limit on {result.limit}" if result.limit else result.output.strip()[-300:]
            raise Fault(f"A container of {self._image} could not be set up: {cause}. See docs/docker.md for its needs.")
        return result.data

    def size(self) -> int:
        """The bytes that it has added to its image."""
        with as_fault("measure a container"):
            about = self._engine.request("GET", f"/containers/{self._id}/json", params={"size": 1}).json()
        return int(about.get("SizeRw") or 0)

    def ran_out_of_memory(self) -> bool:
        return self._has_had("oom")

    def _has_had(self, event: str) -> bool:
        """Since it last started. The engine may run in a virtual machine, so only its own clock will do."""
        with as_fault("list a container's events"):
            times = self._api.inspect_container(self._id)["State"]["StartedAt"], self._api.info()["SystemTime"]
            since, until = (f"{datetime.fromisoformat(moment).timestamp():.6f}" for moment in times)
            query = {"since": since, "until": until, "filters": json.dumps({"container": [self._id], "event": [event]})}
            return bool(self._engine.request("GET", "/events", params=query).content.strip())

    @contextmanager
    def _watched(self, timeout_s: float, max_size: int | None) -> Iterator[list[str]]:
        """Stop the container at the limit on time or disk, and name it. Docker's usual storage has no disk quota."""
        exceeded: list[str] = []
        done, deadline = threading.Event(), time.monotonic() + timeout_s

        def is_full() -> bool:
            with suppress(Fault):  # files may vanish while the engine counts them
                return max_size is not None and self.size() > max_size
            return False

        def watch() -> None:
            while not done.wait(min(DISK_CHECK_EVERY_S, deadline - time.monotonic())):
                limit = "time" if time.monotonic() >= deadline else "disk" if is_full() else None
                if limit and not done.is_set():
                    exceeded.append(limit)
                    self.stop()
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield exceeded
        finally:
            done.set()

    def _output(self, run: str, timeout_s: float, max_output: int) -> bytes:
        """The SDK's `exec_start` reads the bare socket, and so loses whatever arrived along with the reply's headers.

        Unless it is asked to upgrade the connection, the engine sends the same frames as an ordinary body.
        """
        output, options = bytearray(), {"Tty": False, "Detach": False}
        with self._engine.request("POST", f"/exec/{run}/start", busy_s=timeout_s, json=options, stream=True) as reply:
            while len(output) <= max_output and len(header := reply.raw.read(8)) == 8:
                output += reply.raw.read(int.from_bytes(header[4:]))
        return bytes(output)

    def _exit_code(self, run: str) -> int:
        for pause in (0.05, 0.2, 0.5, 1, 2, 0):
            state = self._api.exec_inspect(run)
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            time.sleep(pause)
        # A broken stream ends as a whole one does.
        raise Fault("The connection to Docker broke while a command ran. Check that `docker info` answers.")
