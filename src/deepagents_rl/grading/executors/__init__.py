"""The places where tests run: the sandbox and Docker."""

from collections.abc import Callable
from typing import Protocol

from deepagents_rl.grading.results import TestRun
from deepagents_rl.records import Task

Progress = Callable[[str], None]


class Executor(Protocol):
    """Runs a task's tests under a patch, and judges nothing. Safe to call from several threads.

    A task, a patch and a `TestRun` are plain data, so an executor may run the tests on another machine.
    """

    def check(self, task: Task) -> None:
        """Raise `InputError` if the task's tests can never run, or `DarlError` if they cannot here."""

    def identity(self, task: Task) -> str:
        """What a verdict depends on beyond the row."""

    def prepare(self, task: Task, progress: Progress) -> None:
        """Fetch what the task needs, without evicting another's. Raises `DarlError` if it cannot."""

    def run_tests(self, task: Task, patch: str, timeout_s: float, baseline: TestRun | None) -> TestRun:
        """`baseline` is the run of the reference fix. It is None for the task's own patches, which are trusted."""
