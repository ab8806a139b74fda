"""The one policy for trying again after passing trouble: pauses that double, up to a longest one."""

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

T = TypeVar("T")


def retry(
    call: Callable[[], T],
    passing: Callable[[BaseException], bool],
    *,
    attempts: float = float("inf"),
    patience_s: float = float("inf"),
    first_s: float = 1.0,
    longest_s: float = 60.0,
    asked_s: Callable[[BaseException], float] = lambda _: 0.0,
    before_pause: Callable[[BaseException, float], Any] = lambda *_: None,
    sleep: Callable[[float], Any] = time.sleep,
) -> T:
    """Return `call()`, trying again while it raises an error that is `passing`. The last error is raised as it is.

    It gives up after `attempts` calls, or `patience_s` after the first failure, however long that call took.
    `asked_s(error)` is the pause that the server asked for. That is kept even if it outlasts the patience, because a
    rate limit is sure to end. `before_pause(error, seconds)` can log, and `sleep` can raise to stop early.
    """
    backoff = wait_exponential(first_s, longest_s)
    ends: float | None = None

    def error_of(state: RetryCallState) -> BaseException:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        return error

    def left_s() -> float:
        nonlocal ends
        ends = ends or time.monotonic() + patience_s
        return ends - time.monotonic()

    def pause_s(state: RetryCallState) -> float:
        spread = backoff(state) * random.SystemRandom().uniform(1, 1.25)  # or many callers come back at once
        return max(min(spread, longest_s, left_s()), asked_s(error_of(state)), 0)

    return Retrying(
        retry=retry_if_exception(passing),
        stop=lambda state: state.attempt_number >= attempts or left_s() <= 0,
        wait=pause_s,
        before_sleep=lambda state: before_pause(error_of(state), state.upcoming_sleep),
        sleep=sleep,
        reraise=True,
    )(call)
