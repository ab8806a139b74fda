"""Signals: any command unwinds on one, and a run stops at a moment when its state is whole."""

import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

_REASONS = {
    signal.SIGINT: "interrupted",
    signal.SIGTERM: "told to stop",
    signal.SIGHUP: "cut off from its terminal",
    signal.SIGALRM: "out of time",
}


@contextmanager
def handling(
    handler: Callable[[int, object], None], always: Collection[int] = (), unless_ignored: Collection[int] = ()
) -> Iterator[None]:
    """Have `handler` take these signals within the block. Only the main thread can, so elsewhere this does nothing."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (*always, *(n for n in unless_ignored if signal.getsignal(n) != signal.SIG_IGN)):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


class Stopped(BaseException):
    """A signal has ended a run. It is not an `Exception`, so that no library's handler swallows it."""

    def __init__(self, reason: signal.Signals) -> None:
        super().__init__(_REASONS[reason])
        self.planned = reason == signal.SIGALRM


class Interrupts:
    """Turns Ctrl-C, SIGTERM, a hang-up or the time limit into `Stopped`, but never while the trainer commits."""

    def __init__(self) -> None:
        self._held = 0
        self._waiting: Stopped | None = None
        self._stopping = False

    @contextmanager
    def installed(self, seconds_left: float | None) -> Iterator[None]:
        """Raise `Stopped` in the main thread at the first signal. Only a second Ctrl-C cuts the clean-up short."""
        hang_up = {signal.SIGHUP}  # which nohup ignores
        with handling(self._handle, _REASONS.keys() - hang_up, hang_up), ExitStack() as undo:
            if seconds_left is not None and signal.getsignal(signal.SIGALRM) == self._handle:
                signal.setitimer(signal.ITIMER_REAL, max(seconds_left, 0.001))
                undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            yield

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off a stop until the end of the block."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
        if not self._held and self._waiting:
            stop, self._waiting = self._waiting, None
            raise stop

    def stopping(self) -> None:
        """The run is saving itself already."""
        self._stopping = True

    def _handle(self, number: int, frame: object) -> None:
        if self._stopping:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self._stopping = True
        if not self._held:
            raise Stopped(signal.Signals(number))
        self._waiting = Stopped(signal.Signals(number))
