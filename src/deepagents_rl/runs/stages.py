"""A run's training steps, divided into its stages. Rewards in one stage say nothing about those in another."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean

from deepagents_rl.runs.events import StepDone
from deepagents_rl.runs.rows import EpisodeRow


@dataclass(frozen=True)
class Stage:
    """Steps whose rewards mean the same: one environment, one set of tasks and one set of rules.

    A resume that changes the rules or tasks splits a stage in two of the same number. The warm start is in no stage.
    """

    number: int
    """From 1, as in the log."""
    continued: bool
    """Whether this is a later part of a stage that a resume split."""
    env: str
    setting: str
    """The config key that names its tasks."""
    tasks: object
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


def find_stages(
    steps: Sequence[StepDone], rows: Sequence[EpisodeRow], tasks_of: Callable[[int, int], tuple[str, object]]
) -> list[Stage]:
    """Each step names its stage. In a folder whose steps do not, only a change of environment shows one.

    `tasks_of` gives the key and the value of the setting that named a stage's tasks, from its index and a step.
    """
    played = defaultdict(list)
    for row in rows:
        if row.split == "train":
            played[row.step or 0].append(row)
    events = {event.step: event for event in steps}
    recorded = {
        step: (int(event.metrics["train/stage"]), event.metrics.get("train/rule_changes", 0))
        for step, event in events.items()
        if "train/stage" in event.metrics
    }
    if not recorded:
        runs = groupby(sorted(played), key=lambda step: played[step][0].env)
        recorded = {step: (index, 0) for index, (_, numbers) in enumerate(runs) for step in numbers}
    # Release 0.1.0 did not count changes of the rules, but its episodes show a change of `reward.preset`.
    presets = [(step, row.preset) for step in sorted(played) for row in played[step] if row.preset]
    switches = [step for (_, was), (step, now) in pairwise(presets) if now != was]
    stages: list[Stage] = []
    for (index, *_), group in groupby(sorted(recorded), key=lambda step: (*recorded[step], bisect(switches, step))):
        numbers = list(group)
        episodes = tuple(row for step in numbers for row in played[step])
        setting, tasks = tasks_of(index, numbers[-1])
        stages.append(
            Stage(
                number=index + 1,
                continued=any(stage.number == index + 1 for stage in stages),
                env=episodes[0].env if episodes else "",
                setting=setting,
                tasks=tasks,
                first=numbers[0],
                last=numbers[-1],
                steps=tuple(events[step] for step in numbers if step in events),
                rows=episodes,
            )
        )
    return stages
