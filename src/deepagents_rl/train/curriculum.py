"""Which tasks to train on next. Drawing changes nothing: the caller keeps the new state, or drops it."""

import random
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from deepagents_rl.config.training import CurriculumConfig
from deepagents_rl.records import Record
from deepagents_rl.train.grpo.groups import Sample, has_signal, rewards

_MEMORY = 4
"""Groups remembered for each task, so that a task's record follows the model."""
_SHARPNESS = 3
"""Draws go by the chance of mixed rewards to this power, so that a few good tasks outweigh many unlikely ones."""


class Visit(Record):
    """How one group on a task went. `mixed` says that its rewards differed."""

    mean_reward: float
    mixed: bool


class Curriculum(Record):
    """What a stage has seen of its tasks, from which it draws those most likely to give a gradient."""

    position: int = 0
    """How far the shuffled passes over all tasks have got."""
    visits: dict[str, tuple[Visit, ...]] = {}
    first_mixed: int = 0
    """How many tasks gave mixed rewards on their first visit."""

    def draw(
        self, ids: Sequence[str], count: int, config: CurriculumConfig, seed: int, draw: str
    ) -> tuple[list[str], "Curriculum"]:
        """`count` task ids, distinct if there are enough. `draw` names this draw within the run."""
        chance = random.Random(f"{seed}/{draw}")
        position = self.position
        chosen: list[str] = []
        while len(chosen) < count:
            taken = set(chosen) if len(chosen) < len(ids) else set()
            if config.sampling == "uniform" or not self.visits or chance.random() < config.explore:
                lap, place = divmod(position, len(ids))
                position += 1
                task = ids[_shuffled(len(ids), seed, lap)[place]]
            else:
                task = chance.choices(ids, self._weights(ids, taken))[0]
            if task not in taken:
                chosen.append(task)
        return chosen, self.replace(position=position)

    def after(self, task_id: str, group: Sequence[Sample]) -> "Curriculum":
        """With one more group on record. Faults say nothing about a task."""
        if len(found := rewards(group)) < 2:
            return self
        visit, earlier = Visit(mean_reward=fmean(found), mixed=has_signal(group)), self.visits.get(task_id, ())
        return self.replace(
            visits=self.visits | {task_id: (*earlier, visit)[-_MEMORY:]},
            first_mixed=self.first_mixed + (visit.mixed and not earlier),
        )

    def _weights(self, ids: Sequence[str], taken: set[str]) -> list[float]:
        # A new task is as promising as new tasks have been. Where most are, draws stay close to uniform.
        prior = (self.first_mixed + 0.5) / (len(self.visits) + 1)
        known = {
            task: ((sum(visit.mixed for visit in visits) + prior) / (len(visits) + 1)) ** _SHARPNESS
            for task, visits in self.visits.items()
        } | dict.fromkeys(taken, 0.0)
        unknown = prior**_SHARPNESS
        return [known.get(task, unknown) for task in ids]


@lru_cache(maxsize=4)
def _shuffled(size: int, seed: int, lap: int) -> list[int]:
    return random.Random(f"{seed}/lap/{lap}").sample(range(size), size)
