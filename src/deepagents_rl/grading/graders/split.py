"""Grading here whatever can be, and at home the rest."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from deepagents_rl.background import in_background
from deepagents_rl.errors import Unrunnable
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.grading.graders.local import LocalGrader
from deepagents_rl.grading.graders.remote import RemoteGrader
from deepagents_rl.records import Task, Verdict

log = logging.getLogger(__name__)


class SplitGrader:
    """The home grader is not asked about a task that this machine can grade, so it may be away until it is needed."""

    def __init__(self, here: LocalGrader, home: RemoteGrader) -> None:
        self._here, self._home = here, home
        self._at_home: set[str] = set()

    def ready(self, tasks: Sequence[Task]) -> list[Task]:
        """Those that this machine can grade. Only if there is none, those that the home grader can."""
        with suppress(Unrunnable):
            return self._here.ready(tasks)
        return self._sent_home(self._home.ready(tasks))

    def add(self, tasks: Sequence[Task]) -> list[Task]:
        """Of some tasks that `ready` left out, those that the home grader can grade. It waits out an outage."""
        if not tasks:
            return []
        log.info("Asking the home grader for %d more tasks, which cannot be graded here.", len(tasks))
        return self._sent_home(self._home.ready(tasks, patient=True))

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        goes_home = [task.fingerprint() in self._at_home for task, _ in submissions]
        if not any(goes_home):
            return self._here.grade(submissions)
        sent = [submission for submission, home in zip(submissions, goes_home, strict=True) if home]
        kept = [submission for submission, home in zip(submissions, goes_home, strict=True) if not home]
        awaited = in_background(lambda: self._home.grade(sent), "home-grading")
        verdicts = {False: iter(self._here.grade(kept)), True: iter(awaited.result())}
        return [next(verdicts[home]) for home in goes_home]

    def _sent_home(self, tasks: list[Task]) -> list[Task]:
        self._at_home.update(task.fingerprint() for task in tasks)
        return tasks
