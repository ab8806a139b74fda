"""Running sandboxed jobs side by side, with the results in the order of the jobs."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import TypeVar

from deepagents_rl.sandbox import Sandbox

Job = TypeVar("Job")
Result = TypeVar("Result")

_LOOK_AHEAD = 16
"""Jobs queued for each worker, so that one slow job does not leave the others idle."""


def in_order(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    sandbox: Sandbox,
    wanted: Callable[[], int] | None = None,
) -> Generator[Result, None, None]:
    """Each job's result. At most `wanted()` jobs are under way. An error, or closing this, kills those that run."""
    jobs = iter(jobs)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        try:
            while True:
                room = min(workers * _LOOK_AHEAD, wanted()) if wanted else workers * _LOOK_AHEAD
                for job in islice(jobs, max(0, room - len(pending))):
                    pending.append(pool.submit(work, job))
                if not pending:
                    return
                yield pending[0].result()
                pending.popleft()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while running := [future for future in pending if not future.done()]:
                sandbox.interrupt()  # again and again: a job may be between two commands
                wait(running, timeout=0.1)
