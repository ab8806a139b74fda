"""Leaving out the tasks of a set that an environment cannot pose, and saying so."""

import logging
from collections.abc import Callable, Iterable

from deepagents_rl.errors import InputError
from deepagents_rl.records import Task

log = logging.getLogger(__name__)


def playable(
    spec: str, tasks: Iterable[Task], suits: Callable[[Task], bool], reason: str, limit: int | None = None
) -> list[Task]:
    """The first `limit` tasks that suit. `reason` says what is wrong with the others."""
    kept: list[Task] = []
    left_out: list[str] = []
    for task in tasks:
        if not suits(task):
            left_out.append(task.instance_id)
            continue
        kept.append(task)
        if len(kept) == limit:
            break
    names = ", ".join(left_out[:10]) + (", ..." if len(left_out) > 10 else "")
    if not kept:
        raise InputError(f"{spec}: no task can be played, as {reason} ({names}). Use other tasks or another env.name.")
    if left_out:
        log.warning("%s: left out %d task(s), as %s: %s", spec, len(left_out), reason, names)
    return kept
