"""The connection to a Docker engine. Its containers are confined, labelled, and removed whatever happens."""

import fcntl
import logging
import os
import socket
import tarfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import docker
import urllib3
from docker.errors import DockerException, create_api_error_from_http_exception
from docker.types import HostConfig, Ulimit
from requests import HTTPError, RequestException, Response

from deepagents_rl.cache import cache_dir
from deepagents_rl.errors import Fault

log = logging.getLogger(__name__)

OWNER, HOST, DEADLINE = (f"deepagents-rl.{name}" for name in ("owner", "host", "deadline"))
SILENCE_S = 300
"""How long the engine may say nothing, unless a command is running."""
ENGINE_ERRORS = (DockerException, RequestException, urllib3.exceptions.HTTPError, KeyError)
"""The SDK raises `KeyError` for an error reply with no `message`, as a proxy's may be."""
_PROCESSES_OF_ONE_USER = 4096


@contextmanager
def as_fault(doing: str) -> Iterator[None]:
    try:
        yield
    except (*ENGINE_ERRORS, tarfile.TarError) as error:
        cause = getattr(error, "explanation", None) or error
        raise Fault(f"Docker could not {doing}: {cause}. Check that `docker info` answers.") from error


@dataclass(frozen=True)
class Limits:
    """What one container may use. Sizes are in bytes."""

    memory: int
    cpus: float
    processes: int
    file_size: int
    lifetime_s: int


class Engine:
    """One process's connection. A container names a file that its owner keeps locked, so others can tell an orphan."""

    def __init__(self) -> None:
        self.closing = threading.Event()
        with as_fault("be reached"):
            self.api = docker.from_env(timeout=SILENCE_S).api
            self.info = self.api.info()
        (owners := cache_dir() / "docker" / "owners").mkdir(parents=True, exist_ok=True)
        self._owner = owners / uuid.uuid4().hex
        self._claim = self._owner.open("x")
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        self._sweep()

    def close(self) -> None:
        self.closing.set()
        self._sweep()
        with suppress(*ENGINE_ERRORS):
            if not self.api.containers(all=True, filters={"label": f"{OWNER}={self._owner}"}):
                self._owner.unlink(missing_ok=True)
        self._claim.close()
        self.api.close()

    @contextmanager
    def created(self, image: str, platform: str, limits: Limits, hidden: Sequence[str] = ()) -> Iterator[str]:
        """The id of a fresh container that has not started. The `hidden` folders of the image appear empty.

        Its first process only waits for the end of its input, or of its lifetime. All others end with it.
        """
        self._sweep()
        deadline = int(time.time()) + limits.lifetime_s
        with as_fault(f"create a container of {image}"):
            identifier = self.api.create_container(
                image,
                entrypoint=["/bin/bash", "-c"],
                command=[f"read -t {limits.lifetime_s}"],
                stdin_open=True,
                user="root",
                labels={OWNER: str(self._owner), HOST: socket.gethostname(), DEADLINE: str(deadline)},
                host_config=self._confinement(limits, hidden),
                platform=platform,
                use_config_proxy=False,  # or the SDK copies in the user's proxy settings, password and all
            )["Id"]
        try:
            self.check_open()
            yield identifier
        finally:
            self._remove(identifier)

    def _confinement(self, limits: Limits, hidden: Sequence[str]) -> HostConfig:
        """A rootless engine may lack cgroup controllers. It then refuses a CPU limit, and drops the others."""
        ulimits = {"fsize": limits.file_size, "core": 0}
        if not self.info.get("MemoryLimit"):
            ulimits["data"] = limits.memory
        if not self.info.get("PidsLimit"):
            ulimits["nproc"] = _PROCESSES_OF_ONE_USER
        return self.api.create_host_config(
            network_mode="none",
            mem_limit=limits.memory,
            memswap_limit=limits.memory,
            nano_cpus=int(min(limits.cpus, self.info["NCPU"]) * 1e9) if self.info.get("CpuCfsQuota") else None,
            pids_limit=limits.processes,
            ulimits=[Ulimit(name=name, soft=value, hard=value) for name, value in ulimits.items()],
            tmpfs=dict.fromkeys(hidden, ""),
            cap_drop=["MKNOD", "NET_RAW"],
            security_opt=["no-new-privileges"],
        )

    def request(self, method: str, path: str, *, busy_s: float = 0, **options: Any) -> Response:
        """For what the SDK has no call for, or one that may wait for ever. Raises `APIError` as the SDK does."""
        url = f"{self.api.base_url}/v{self.api.api_version}{path}"
        reply = self.api.request(method, url, timeout=self.api.timeout + busy_s, **options)
        try:
            reply.raise_for_status()
        except HTTPError as error:
            create_api_error_from_http_exception(error)
        return reply

    def check_open(self) -> None:
        if self.closing.is_set():
            raise Fault("The connection to Docker is closing.")

    def _sweep(self) -> None:
        """Remove the containers of processes that died, and our own if we are closing."""
        with suppress(*ENGINE_ERRORS):  # the next sweep will do it
            for container in self.api.containers(all=True, filters={"label": OWNER}):
                labels = container["Labels"]
                expired = container["State"] != "running" and int(labels.get(DEADLINE, 0)) < time.time()
                if labels[OWNER] == str(self._owner):
                    finished = self.closing.is_set()
                else:
                    finished = labels.get(HOST) == socket.gethostname() and _is_released(labels[OWNER])
                if finished or expired:
                    self._remove(container["Id"])

    def _remove(self, container: str) -> None:
        try:
            self.api.remove_container(container, v=True, force=True)
        except ENGINE_ERRORS as error:
            log.debug("Container %s is left for a later sweep: %s", container[:12], error)


def _is_released(claim: str) -> bool:
    try:
        descriptor = os.open(claim, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False  # its owner sees other files than we do
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True
