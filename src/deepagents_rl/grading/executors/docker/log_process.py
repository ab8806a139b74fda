"""swebench's log parsers, in a process of their own and under a limit on processor time.

Tests can print lines on which the parsers' patterns run for hours. In the grader's process nothing could stop such a
match, and every other thread would wait for it.
"""

import atexit
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import NamedTuple

from swebench.harness.grading import get_logs_eval
from swebench.types import TestSpec

from deepagents_rl.errors import Fault

MAX_CPU_S = 20.0
_PARSER_ERRORS = (LookupError, ValueError, TypeError, AttributeError, RecursionError, TimeoutError)


class ParsedLog(NamedTuple):
    """What a parser made of a log."""

    statuses: dict[str, str]
    found: bool
    """Whether the log holds a whole run of the tests."""


class _Process:
    """Started at the first log and kept, as swebench takes seconds to import. It ends when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def parse(self, spec: TestSpec, lines: list[str]) -> ParsedLog | None:
        """None for a log that the parser chokes on, which is the tests' doing."""
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self.close()
                command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
                # In a session of its own, so that Ctrl-C reaches only the grader, which then closes it.
                self._child = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                )
                atexit.register(self.close)
            assert self._child.stdin and self._child.stdout
            try:
                pickle.dump(((spec, lines), MAX_CPU_S), self._child.stdin)
                self._child.stdin.flush()
                parsed: ParsedLog | None = pickle.load(self._child.stdout)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self.close()
                raise Fault("The process that reads test logs ended early. Check the memory and disk.") from error
            return parsed

    def close(self) -> None:
        if child := self._child:
            self._child = None
            atexit.unregister(self.close)
            with suppress(BrokenPipeError), child:
                child.kill()


parse = _Process().parse


def serve() -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    requests, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    signal.signal(signal.SIGPROF, give_up)
    with suppress(EOFError, BrokenPipeError):
        while True:
            request, seconds = pickle.load(requests)
            parsed = None
            with suppress(*_PARSER_ERRORS):
                signal.setitimer(signal.ITIMER_PROF, seconds)
                try:
                    parsed = _parsed(*request)
                finally:
                    signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(parsed, answers)
            answers.flush()


def _parsed(spec: TestSpec, lines: list[str]) -> ParsedLog:
    with tempfile.NamedTemporaryFile("w", errors="replace", prefix="darl-log-") as file:
        file.write("\n".join(lines))
        file.flush()
        return ParsedLog(*get_logs_eval(spec, file.name))
