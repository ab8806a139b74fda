"""Delivery to a tracking service from a thread of its own, so that an outage costs training nothing."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from deepagents_rl.retrying import retry

MAX_BACKLOG_BYTES = 64 * 2**20
_FIRST_PAUSE_S = 1.0


class Undelivered(Exception):
    """The service did not take an upload, but may later."""


class Rejected(Exception):
    """The service will never take this upload."""


class Upload(NamedTuple):
    """One request to a service, and about how many bytes it holds while it waits."""

    send: Callable[[], None]
    size: int
    expendable: bool = False
    """Dropped before the others when the backlog is full."""


class UploadQueue:
    """Sends uploads in order, retrying until they arrive. Each outage and each loss is reported once."""

    def __init__(self, service: str, report: Callable[[str], None], max_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._service, self._report, self._max_bytes = service, report, max_bytes
        self._changed = threading.Condition()
        self._backlog: deque[Upload] = deque()
        self._bytes = 0
        self._sending = self._failing = self._overflowed = self._closing = self._stopped = False
        self._thread = threading.Thread(target=self._run, name=f"{service} uploads", daemon=True)
        self._thread.start()

    def post(self, upload: Upload) -> None:
        with self._changed:
            self._backlog.append(upload)
            self._bytes += upload.size
            while self._bytes > self._max_bytes:
                dropped = next((waiting for waiting in self._backlog if waiting.expendable), self._backlog[0])
                self._backlog.remove(dropped)
                self._bytes -= dropped.size
                if not self._overflowed:
                    self._overflowed = True
                    self._report(f"{self._service} is too far behind, so its oldest data is being dropped.")
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> None:
        """Wait for the backlog to arrive, but not at all during an outage."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._failing or self._idle(), timeout_s):
                self._fail(f"still sending after {timeout_s:g} s")

    def close(self, timeout_s: float) -> bool:
        """Give the backlog one last try, and say whether all of it went."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(timeout_s)
        with self._changed:
            self._stopped = True
            if not self._idle():
                self._report(f"{self._service} did not get the end of this run. The run folder has all of it.")
            return self._idle()

    def _idle(self) -> bool:
        return not self._backlog and not self._sending

    def _run(self) -> None:
        while upload := self._take():
            if not self._deliver(upload):
                return

    def _take(self) -> Upload | None:
        with self._changed:
            self._sending = False
            if not self._backlog:
                self._overflowed = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._backlog or self._closing)
            if self._stopped or not self._backlog:
                return None
            upload = self._backlog.popleft()
            self._bytes -= upload.size
            self._sending = True
            return upload

    def _deliver(self, upload: Upload) -> bool:
        """False if the queue was closed before the service would take it."""
        last_try = False

        def attempt() -> None:
            nonlocal last_try
            last_try = self._closing
            try:
                upload.send()
            except Undelivered as error:
                with self._changed:
                    self._fail(str(error))
                raise

        def pause(seconds: float) -> None:
            with self._changed:
                self._changed.wait_for(lambda: self._closing, seconds)

        def passing(error: BaseException) -> bool:
            return isinstance(error, Undelivered) and not (last_try or self._stopped)

        try:
            retry(attempt, passing, first_s=_FIRST_PAUSE_S, sleep=pause)
        except Undelivered:
            return False
        except Exception as error:  # noqa: BLE001 - whatever a client raises, the next upload must still go
            cause = error if isinstance(error, Rejected) else repr(error)
            self._report(f"{self._service} did not take some data ({cause}).")
        else:
            with self._changed:
                if self._failing:
                    self._failing = False
                    self._report(f"{self._service} is back, and is being sent what it missed.")
        return True

    def _fail(self, cause: str) -> None:
        if not (self._failing or self._stopped):
            self._failing = True
            self._report(f"{self._service} is not taking data ({cause}). Training goes on, and sending is retried.")
            self._changed.notify_all()
