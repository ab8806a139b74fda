"""Held-out tasks, played greedily through the same loop and compared with step 0."""

import logging
import time
from collections.abc import Sequence
from typing import Literal

from deepagents_rl.agent.policy import Job
from deepagents_rl.agent.scoring import score
from deepagents_rl.envs.base import Environment
from deepagents_rl.errors import DarlError
from deepagents_rl.grading.base import Grader
from deepagents_rl.records import Episode
from deepagents_rl.report.stats import compare, describe
from deepagents_rl.tracking.events import Evaluated
from deepagents_rl.tracking.summary import evaluation, mean, one_line
from deepagents_rl.train.course import Course
from deepagents_rl.train.crew import Crew, Worker
from deepagents_rl.train.state import Result, RunState

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, course: Course, crew: Crew, grader: Grader | None) -> None:
        self.course, self.crew, self.grader = course, crew, grader

    def evaluate(self, state: RunState, *, final: bool) -> tuple[list[tuple[Evaluated, list[Episode]]], RunState]:
        """`tasks.eval`, then at the start and the end `tasks.test`."""
        splits: list[Literal["eval", "test"]] = ["eval"]
        if "test" in self.course.held_out and (final or state.step == 0):
            splits.append("test")
        found = []
        for split in splits:
            started = time.perf_counter()
            episodes = [e.replace(step=state.step, split=split) for e in self._play(self.course.env, split)]
            event = evaluation(state.step, split, episodes).replace(
                metrics=self.course.env.summarize(episodes),
                versus_baseline=compare(state.baseline[split], episodes) if state.step else None,
                seconds=time.perf_counter() - started,
            )
            if event.mean_reward_total is None and (final or state.step == 0):
                raise DarlError(f"Every episode on tasks.{split} was a fault: {episodes[0].error}")
            log.info("%s at step %d: %s", split, state.step, one_line(event))
            if event.versus_baseline:
                log.info("Against step 0: %s", describe(event.versus_baseline))
            found.append((event, episodes))
            state = state.replace(last_seconds=state.last_seconds | {split: event.seconds})
            if state.step == 0:
                state = state.replace(baseline=state.baseline | {split: self.results(episodes)})
        event = found[0][0]
        scores = {} if event.mean_reward_total is None else {state.step: event.mean_reward_total}
        spent = state.evaluation_seconds + event.seconds
        return found, state.replace(scores=state.scores | scores, evaluation_seconds=spent)

    def stage_passed(self, state: RunState, event: Evaluated) -> bool:
        """Whether the present stage has reached its score, in its own environment."""
        stage = self.course.stages[state.stage]
        if stage.ends is None or stage.ends.score is None:
            return False
        reached = event.mean_reward_total
        if stage.env is not self.course.env:
            reached = mean(episode.reward for episode in self._play(stage.env, "eval"))
            log.info("The stage's score in %s: %s of %s", stage.env.name, reached, stage.ends.score)
        return reached is not None and reached >= stage.ends.score

    @staticmethod
    def results(episodes: Sequence[Episode]) -> tuple[Result, ...]:
        return tuple(Result(instance_id=e.instance_id, reward=e.reward, resolved=e.resolved) for e in episodes)

    def _play(self, env: Environment, split: str) -> list[Episode]:
        tasks = self.course.held_out[split]
        jobs = [Job(task, group=group) for group, task in enumerate(tasks)]
        attempts = self.crew.do(Worker.play, env.config.env.name, env.state(), jobs)
        return score(env, self.grader, tasks, attempts)
