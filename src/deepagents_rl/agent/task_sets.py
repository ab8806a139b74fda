"""Choosing and preparing the tasks that are played."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from deepagents_rl.agent.loop import seed_of
from deepagents_rl.envs.base import Environment
from deepagents_rl.errors import DarlError
from deepagents_rl.grading.graders.base import Grader
from deepagents_rl.records import Task
from deepagents_rl.tasks.sources.fetching import freeze

log = logging.getLogger(__name__)


def gradable(env: Environment, grader: Grader | None, tasks: Sequence[Task], name: str) -> list[Task]:
    """Those of the tasks that can be scored now. The grader logs the names of the others, and why.

    Their local sources are copied now, so that an edit during the run cannot change them.
    """
    ready = grader.ready(tasks) if grader and env.needs_grader else list(tasks)
    if not ready:
        advice = "let the grader finish its --prefetch" if env.config.grader.url else "set grader.url to a home grader"
        raise DarlError(
            f"None of the {len(tasks)} tasks in {name} can be graded, for the reasons in the log. "
            f"Choose other tasks, or {advice}."
        )
    if len(ready) < len(tasks):
        log.warning("%s: %d of %d tasks can be graded. The others are left out.", name, len(ready), len(tasks))
    freeze(ready)
    return ready


def subset(tasks: Sequence[Task], limit: int) -> list[Task]:
    """A fixed, spread-out choice in the file's order. The first rows of a dataset are often all from one repository."""
    chosen = set(sorted((task.instance_id for task in tasks), key=seed_of)[: limit or None])
    return [task for task in tasks if task.instance_id in chosen]


def prepare(env: Environment, tasks: Sequence[Task]) -> None:
    """Fetch sources and build test environments, so that a broken task fails now and not in the run."""
    pool = ThreadPoolExecutor(4, "prepare")
    try:
        list(pool.map(env.prepare, tasks))
    finally:
        pool.shutdown(cancel_futures=True)
