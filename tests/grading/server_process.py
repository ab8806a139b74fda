"""The real `grader/server.py` in a process of its own, which a test may kill and start again on the same port."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import requests

SCRIPT = Path(__file__).resolve().parents[2] / "grader" / "server.py"
TOKEN = "a-test-token-that-is-long-enough"


def wait_until(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


class ServerProcess:
    """`with ServerProcess(spec, folder) as server`: then `.url`, `.token`, `.output`, `.kill()` and `.start()`.

    `tasks` is one spec or a list. With `token=None` the server makes its own. `launcher` goes before the script.
    """

    def __init__(self, tasks, folder, *arguments, token=TOKEN, env=None, launcher=()):
        specs = tasks if isinstance(tasks, list) else [tasks]
        self.state, self.log = Path(folder, "state"), Path(folder, "server.log")
        self.arguments = [*(f"--tasks={spec}" for spec in specs), f"--state={self.state}", *map(str, arguments)]
        self.token, self.port, self.process = token, 0, None
        self._command = [sys.executable, *launcher, SCRIPT]
        self._env = os.environ | {"SWE_GRADER_TOKEN": token or ""} | (env or {})

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exception):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def output(self):
        """What every start so far has printed."""
        return self.log.read_text(errors="replace")

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        skipped = len(self.output)
        with self.log.open("ab") as log:
            command = [*self._command, *self.arguments, f"--port={self.port}"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=self._env)

        def announced():
            assert self.process.poll() is None, self.output
            return re.search(r"SWE_GRADER_URL=\S+:(\d+)\nSWE_GRADER_TOKEN(?:=(\S+))?.*\n", self.output[skipped:])

        port, token = wait_until(announced).groups()
        self.port, self.token = int(port), token or self.token
        requests.get(f"{self.url}/health", timeout=120).raise_for_status()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self, how=signal.SIGTERM):
        """Gives the exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.kill()
            raise
