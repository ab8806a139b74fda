"""One GRPO step: draw tasks, play groups, have them graded, and take the gradient."""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from deepagents_rl.agent.loop import score, seed_of
from deepagents_rl.agent.policy import EpisodeJob
from deepagents_rl.background import in_background
from deepagents_rl.config import Config
from deepagents_rl.errors import InputError
from deepagents_rl.grading.graders.base import Grader
from deepagents_rl.records import Episode
from deepagents_rl.train.distributed.workers import Worker, WorkerGroup
from deepagents_rl.train.grpo.groups import Sample, is_flat
from deepagents_rl.train.grpo.trl_adapter import Update
from deepagents_rl.train.plan import TrainingPlan
from deepagents_rl.train.state import Rollout, RunState


@dataclass(frozen=True)
class StepResult:
    """A step whose gradients wait in the workers. Nothing has changed until the caller commits it."""

    state: RunState
    stage: int
    episodes: list[Episode]
    groups: list[Sequence[Sample]]
    update: Update
    seconds: dict[str, float]


class GrpoStep:
    """Takes a run from one state to the next gradient.

    With overlap, step N+1 is played while step N is graded, so data is never more than one step stale.
    """

    def __init__(self, config: Config, plan: TrainingPlan, workers: WorkerGroup, grader: Grader | None) -> None:
        self.config, self.plan, self.workers, self.grader = config, plan, workers, grader
        overlap = config.train.overlap_grading
        self.overlap = bool(config.grader.url and grader) if overlap is None else overlap
        self._grading: tuple[Rollout, Future[list[Episode]]] | None = None
        self._seconds: dict[str, float] = {}

    def step(self, state: RunState) -> StepResult:
        number, policy = state.step + 1, self.workers.worker.policy
        started = time.perf_counter()
        policy.seconds.clear()
        self._seconds = {"grading": 0.0}

        rollout = state.pending
        if rollout and not self._still_known(rollout):
            rollout = None
        if rollout is None:
            rollout, state = self._play(state, number, self.config.train.groups_per_step)
        grading = self._grading[1] if self._grading and self._grading[0] is rollout else self._grade(rollout)
        state, self._grading = state.replace(pending=None), None
        if self.overlap and number < self.plan.total_steps:
            count = self.config.train.groups_per_step + min(state.flat_groups, self.config.curriculum.refills)
            ahead, state = self._play(state, number + 1, count)
            state, self._grading = state.replace(pending=ahead), (ahead, self._grade(ahead))
        episodes, groups, state = self._collect(state, rollout, grading)

        spare, flat = 0 if self.overlap else self.config.curriculum.refills, sum(map(is_flat, groups))
        while count := min(flat, spare):
            refill, state = self._play(state, number, count, first_group=len(groups))
            more_episodes, more_groups, state = self._collect(state, refill, self._grade(refill))
            episodes, groups = episodes + more_episodes, groups + more_groups
            spare, flat = spare - count, sum(map(is_flat, more_groups))

        before = time.perf_counter()
        update = self.workers.do(Worker.compute_gradients, groups, number, stale=rollout.played_after < state.step)
        now = time.perf_counter()
        seconds = {**policy.seconds, **self._seconds, "backward": now - before, "total": now - started}
        episodes = [episode.replace(step=number, split="train") for episode in episodes]
        state = state.replace(flat_groups=sum(map(is_flat, groups)))
        return StepResult(state, rollout.stage, episodes, groups, update, seconds)

    def _still_known(self, rollout: Rollout) -> bool:
        """A resumed run may have lost a task, for example if the grader has set it aside."""
        tasks = self.plan.stages[rollout.stage].drawn_from
        sizes = Counter(attempt.group for attempt in rollout.attempts).values()
        known = all(attempt.instance_id in tasks for attempt in rollout.attempts)
        return known and set(sizes) == {self.config.train.group_size}

    def _play(self, state: RunState, number: int, count: int, first_group: int = 0) -> tuple[Rollout, RunState]:
        stage, train = self.plan.stages[state.stage], self.config.train
        allowed = [name for name, task in stage.drawn_from.items() if stage.env.admits(task, number - 1)]
        if not allowed:
            raise InputError(f"The {stage.env.name} environment admits no training task at step {number}.")
        draw = f"{number}/{first_group}"
        drawn, curriculum = state.curriculum.draw(allowed, count, self.config.curriculum, train.seed, draw)
        jobs = [
            EpisodeJob(
                stage.drawn_from[name], seed_of(train.seed, number, group, n), train.temperature, train.top_p, group, n
            )
            for group, name in enumerate(drawn, first_group)
            for n in range(train.group_size)
        ]
        attempts = self.workers.play(stage.env, stage.env.state(), jobs)
        rollout = Rollout(stage=state.stage, played_after=state.step, attempts=tuple(attempts))
        return rollout, state.replace(curriculum=curriculum)

    def _grade(self, rollout: Rollout) -> Future[list[Episode]]:
        stage = self.plan.stages[rollout.stage]
        tasks = [stage.drawn_from[attempt.instance_id] for attempt in rollout.attempts]
        return in_background(lambda: score(stage.env, self.grader, tasks, rollout.attempts), "grading")

    def _collect(
        self, state: RunState, rollout: Rollout, grading: Future[list[Episode]]
    ) -> tuple[list[Episode], list[Sequence[Sample]], RunState]:
        started = time.perf_counter()
        episodes = grading.result()
        self._seconds["grading"] += time.perf_counter() - started
        size, curriculum = self.config.train.group_size, state.curriculum
        samples = list(map(Sample.of, rollout.attempts, episodes))
        groups: list[Sequence[Sample]] = [samples[start : start + size] for start in range(0, len(samples), size)]
        if rollout.stage == state.stage:
            for episode, group in zip(episodes[::size], groups, strict=True):
                curriculum = curriculum.after(episode.instance_id, group)
        return episodes, groups, state.replace(curriculum=curriculum)
