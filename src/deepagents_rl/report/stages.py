"""A run's training steps, divided into its stages. Rewards in one stage say nothing about those in another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from deepagents_rl.report.rows import EpisodeRow
from deepagents_rl.tracking.events import StepDone


@dataclass(frozen=True)
class Stage:
    """The steps that a run took in one environment on one set of tasks. The warm start is in no stage."""

    number: int
    """From 1, as in the log."""
    env: str
    own_tasks: str | None
    """Its `stages.train`, or None if it plays `tasks.train`."""
    first: int
    last: int
    steps: tuple[StepDone, ...]
    rows: tuple[EpisodeRow, ...]

    @property
    def scored(self) -> list[EpisodeRow]:
        return [row for row in self.rows if row.reward is not None]

    @property
    def resolved(self) -> int:
        return sum(row.resolved for row in self.rows)

    @property
    def reward(self) -> float | None:
        rewards = [row.reward for row in self.rows if row.reward is not None]
        return fmean(rewards) if rewards else None


def find_stages(steps: Sequence[StepDone], rows: Sequence[EpisodeRow], own_tasks: Sequence[str | None]) -> list[Stage]:
    """Each step names its stage. In a folder whose steps do not, only a change of environment shows one.

    `own_tasks` has the `train` of each of the config's `stages`.
    """
    played = defaultdict(list)
    for row in rows:
        if row.split == "train":
            played[row.step or 0].append(row)
    events = {event.step: event for event in steps}
    recorded = {step: int(e.metrics["train/stage"]) for step, e in events.items() if "train/stage" in e.metrics}
    if not recorded:
        runs = groupby(sorted(played), key=lambda step: played[step][0].env)
        recorded = {step: index for index, (_, numbers) in enumerate(runs) for step in numbers}
    stages = []
    for index, group in groupby(sorted(recorded), key=recorded.__getitem__):
        numbers = list(group)
        episodes = tuple(row for step in numbers for row in played[step])
        stages.append(
            Stage(
                number=index + 1,
                env=episodes[0].env if episodes else "",
                own_tasks=own_tasks[index] if index < len(own_tasks) else None,
                first=numbers[0],
                last=numbers[-1],
                steps=tuple(events[step] for step in numbers if step in events),
                rows=episodes,
            )
        )
    return stages
