"""Doing a slow thing once, for all the threads that ask for it."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the `size` most recently used results that are `worth_keeping`. An exception is never kept."""

    def __init__(self, size: int, worth_keeping: Callable[[T], bool] = lambda _: True) -> None:
        self._size = size
        self._worth_keeping = worth_keeping
        self._lock = threading.Lock()
        self._results: OrderedDict[Hashable, Future[T]] = OrderedDict()

    def get(self, key: Hashable, compute: Callable[[], T]) -> tuple[T, bool]:
        """The result, and whether another call computed it."""
        mine: Future[T] = Future()
        with self._lock:
            future = self._results.setdefault(key, mine)
            self._results.move_to_end(key)
            if len(self._results) > self._size:
                self._results.popitem(last=False)
        if future is not mine:
            return future.result(), True
        try:
            result = compute()
        except BaseException as error:
            self.forget(key)
            mine.set_exception(error)
            raise
        if not self._worth_keeping(result):
            self.forget(key)
        mine.set_result(result)
        return result, False

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._results.pop(key, None)
