"""Events to W&B, whose client runs in a process of its own.

There it sees neither our console nor our secrets, cannot signal the trainer, and can be ended when an outage would
make it wait for ever. The process answers each line that it is sent with one line: empty, or what went wrong.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import requests

from deepagents_rl.config import Config
from deepagents_rl.records import Episode, Record
from deepagents_rl.runs.events import Event, Finished, Started
from deepagents_rl.secrets import Secrets
from deepagents_rl.tracking.scrubbing import scrub
from deepagents_rl.tracking.upload_queue import Parcel, Rejected, Undelivered, UploadQueue
from deepagents_rl.tracking.wandb_rows import AXIS, Row, row_for

FINISH_S = 30.0
_PROBE_S = 10.0
_ANSWER_S = 150.0
_PASSED_ON = ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")


class Opening(Record):
    """The first line that the process is sent. Then come rows, and at the end the run's exit code."""

    run_id: str
    name: str
    project: str
    base_url: str
    api_key: str | None
    config: dict[str, Any]
    folder: str


def wandb_variables(secrets: Secrets) -> dict[str, str]:
    """Those of W&B's own variables that are honoured."""
    values = {name: secrets.get(name) or os.environ.get(name, "").strip() for name in _PASSED_ON}
    return {name: value for name, value in values.items() if value}


class WandbSink:
    def __init__(
        self, config: Config, secrets: Secrets, run_id: str, folder: Path, report: Callable[[str], None]
    ) -> None:
        self._secrets, self._report = secrets, report
        self._variables = wandb_variables(secrets)
        self._offline = self._variables.get("WANDB_MODE") == "offline"
        # The client writes a file for each preview, and Kaggle keeps only 500 files of a kernel's output.
        self._scratch = tempfile.TemporaryDirectory(prefix="darl-wandb-", ignore_cleanup_errors=True)
        self._opening = Opening(
            run_id=run_id,
            name=scrub(config.run.name, secrets),
            project=config.wandb.project,
            base_url=self._variables.get("WANDB_BASE_URL", "https://api.wandb.ai").rstrip("/"),
            api_key=secrets.get("WANDB_API_KEY"),
            # Whoever can see the project should not learn the way to the user's home computer.
            config=scrub(config.model_dump(mode="json", exclude={"grader": {"url"}}), secrets),
            folder=str(folder.absolute()) if self._offline else self._scratch.name,
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_code = 1
        self._closed = False
        self._lock = threading.Lock()
        self._courier = UploadQueue("W&B", report)

    def emit(self, event: Event, episodes: Sequence[Episode] = ()) -> None:
        if isinstance(event, Finished):
            self._exit_code = int(event.status == "failed")
        row = row_for(event, episodes, self._secrets)
        if isinstance(event, Started):
            self._opening = self._opening.replace(name=scrub(event.run_name, self._secrets))
            row = Row(values={AXIS: event.step, "run/model": scrub(event.model, self._secrets)})
        if row:
            line = row.to_json()
            self._courier.post(Parcel(partial(self._send, line), len(line)))

    def close(self) -> None:
        delivered = self._courier.close(FINISH_S)
        with self._lock:
            self._closed = True
            process = self._process
        if process:
            try:
                if delivered and (problem := _exchange(process, json.dumps(self._exit_code), FINISH_S + 15)):
                    self._report(f"W&B did not get the end of this run ({problem}). The run folder has all of it.")
            finally:
                _end(process)
        self._scratch.cleanup()

    def _send(self, line: str) -> None:
        if not self._offline:
            self._probe()
        with self._lock:
            if self._closed:
                raise Undelivered("the run is over")
            opening = self._process is None
            process = self._process = self._process or self._start()
        problem = _exchange(process, self._opening.to_json(), _ANSWER_S) if opening else ""
        if not problem:
            problem = _exchange(process, line, _ANSWER_S)
            if problem and process.poll() is None:
                raise Rejected(problem)
        if problem:
            _end(process)
            self._process = None
            if "previously created and deleted" in problem:
                # W&B never takes that id again. A later resume comes to the same new one.
                self._opening = self._opening.replace(run_id=self._opening.run_id + "r")
                raise Undelivered("its run was deleted, so a new one is being opened")
            raise Undelivered(problem)

    def _probe(self) -> None:
        """The client hides an outage behind endless retries, so ask the service ourselves."""
        try:
            reply = requests.post(
                f"{self._opening.base_url}/graphql",
                json={"query": "query Viewer { viewer { id } }"},
                auth=("api", self._opening.api_key or ""),
                timeout=_PROBE_S,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise Undelivered(f"no answer: {type(error).__name__}") from None
        # An unknown key may be taken as no key, which is no error but has no viewer.
        if reply.status_code == 401 or (reply.ok and re.search(rb'"viewer":\s*null', reply.content)):
            raise Undelivered("WANDB_API_KEY was refused")
        if reply.status_code != 200:
            raise Undelivered(f"HTTP {reply.status_code}")

    def _start(self) -> subprocess.Popen[bytes]:
        inherited = {  # told that it is on Kaggle, the client would first test the network against 8.8.8.8
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("WANDB_", "KAGGLE_")) and self._secrets.redact(value) == value
        }
        ours = {f"WANDB_{kind}_DIR": self._scratch.name for kind in ("CACHE", "CONFIG", "DATA")} | {
            "WANDB_ERROR_REPORTING": "false",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        try:
            return subprocess.Popen(
                [sys.executable, "-m", "deepagents_rl.tracking.wandb_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._scratch.name,
                env=inherited | self._variables | ours,
                start_new_session=True,  # Ctrl-C is for the trainer, which still has events to send
            )
        except OSError as error:
            raise Undelivered(f"its client cannot start: {error}") from None


def _exchange(process: subprocess.Popen[bytes], line: str, timeout_s: float) -> str:
    """Send one line, and give the problem, if any. A process that does not answer in time is ended."""
    assert process.stdin and process.stdout
    watchdog = threading.Timer(timeout_s, process.kill)
    watchdog.daemon = True
    watchdog.start()
    try:
        with suppress(OSError, ValueError):  # the second: `close` got to the pipes first
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()
            if answer := process.stdout.readline():
                return answer.decode().strip()
        _end(process)
        return "its client stopped answering"
    finally:
        watchdog.cancel()


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the client and the uploader that it started, which is in a session of its own."""
    with suppress(psutil.Error):
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    with suppress(OSError), process:
        process.kill()
