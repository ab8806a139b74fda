"""What the rest of the package needs from a grader."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from deepagents_rl.records import Task, Verdict


class Submission(NamedTuple):
    """A patch to be graded, and its task."""

    task: Task
    patch: str


class Grader(Protocol):
    """Turns patches into verdicts, here or at home. Safe to call from several threads."""

    def ready(self, tasks: Sequence[Task]) -> list[Task]:
        """Those of `tasks` that can be graded now, in order. Called before the model loads.

        Raises a `DarlError` that says what to do if the grader cannot work, or cannot ever grade a task.
        """

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        """One verdict for each submission, in order. Trouble on our side is a fault verdict.

        Raises `GraderUnavailable` when waiting longer cannot help.
        """
