"""What a part of the `task` reward is, and what it may look at."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from deepagents_rl.envs.code.changes import FileChange
from deepagents_rl.records import Status, Task, ToolCall, Verdict


class EpisodeWork(NamedTuple):
    """What an episode did in its workspace, beside the reference fix. Reward parts measure it as the episode ends."""

    task: Task
    reference: Sequence[FileChange]
    """Empty for a task that has no known fix."""
    files: Set[str]
    """The repository's files at the start."""
    original: Callable[[str], bytes | None]
    """Gives a file's content at the start."""
    calls: Sequence[ToolCall]
    lines_read: Mapping[str, Set[int]]
    """For each file that was opened, the lines that were seen, counted from 1."""
    patch: str


class RewardPart(NamedTuple):
    """One kind of partial credit. It pays its weight, times what `measure` found, times `by_verdict`.

    This one pays for looking at a test, whatever the grader says:

        RewardPart("read_test", 0.02, lambda work: {"read_test": float(any(map(is_test_path, work.lines_read)))})
    """

    name: str
    """Its key in an episode's `reward_parts`."""
    weight: float
    """More than 0, and relative to the other parts' weights."""
    measure: Callable[[EpisodeWork], Mapping[str, float]] | None = None
    """Gives figures from 0 to 1 by part name, so that parts can share one function. A missing figure is 0.

    None is for a part that goes by the verdict alone.
    """
    by_verdict: Callable[[Verdict | None], float] = lambda verdict: 1.0
    """A factor from 0 to 1. There is no verdict on an episode that changed nothing."""


def damage_factor(verdict: Verdict | None) -> float:
    """What is left of an edit's partial credit: half if it broke one test, a third for two, none if they crashed."""
    if verdict is None:
        return 1.0
    return 0.0 if verdict.crashed or verdict.status in (Status.TIMEOUT, Status.BAD_PATCH) else 1 / (1 + verdict.broken)
