"""Held-out tasks, played greedily through the same loop and compared with step 0."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from deepagents_rl.agent.policy import Job
from deepagents_rl.agent.scoring import score
from deepagents_rl.envs.base import Environment
from deepagents_rl.errors import DarlError
from deepagents_rl.grading.graders.base import Grader
from deepagents_rl.records import Episode
from deepagents_rl.runs.conditions import Conditions
from deepagents_rl.runs.events import Evaluated
from deepagents_rl.runs.scores.comparing import changed_rules, changed_tasks, compare_evaluations, why_not_comparable
from deepagents_rl.runs.scores.stats import describe
from deepagents_rl.runs.summary import evaluation, mean, one_line
from deepagents_rl.train.distributed.workers import Worker, WorkerGroup
from deepagents_rl.train.plan import TrainingPlan
from deepagents_rl.train.state import Result, RunState

log = logging.getLogger(__name__)

Evaluations = list[tuple[Evaluated, list[Episode]]]
HeldOutSplit = Literal["eval", "test"]


class _Scores(NamedTuple):
    rows: Sequence[Result]
    conditions: Conditions


class Evaluator:
    """Plays a run's held-out sets with the weights that the workers hold."""

    def __init__(self, plan: TrainingPlan, workers: WorkerGroup, grader: Grader | None, run_id: str) -> None:
        self.plan, self.workers, self.grader, self.run_id = plan, workers, grader, run_id

    def evaluate(self, state: RunState, *, final: bool) -> tuple[Evaluations, RunState]:
        """`tasks.eval`, then at the start and the end `tasks.test`."""
        splits = self._splits() if final or state.step == 0 else self._splits()[:1]
        found, state = self._evaluate(state, state.step, splits, needed=final or state.step == 0)
        event = found[0][0]
        scores = {} if event.mean_reward_total is None else {state.step: event.mean_reward_total}
        spent = state.evaluation_seconds + event.seconds
        return found, state.replace(scores=state.scores | scores, evaluation_seconds=spent)

    def outdated(self, state: RunState) -> list[HeldOutSplit]:
        """The splits whose baseline is not known to have been played under the present rules and tasks."""

        def holds(was: Conditions, now: Conditions) -> bool:
            return bool(was.tasks) and not changed_rules(was, now) and not changed_tasks(was, now)

        held_out = self.plan.held_out
        return [split for split in self._splits() if not holds(state.conditions[split], held_out[split].conditions)]

    def renew_baseline(self, state: RunState, splits: Sequence[HeldOutSplit]) -> tuple[Evaluations, RunState]:
        """Play step 0 again. The workers must hold the weights that the run began with."""
        return self._evaluate(state, 0, splits, needed=True)

    def stage_passed(self, state: RunState, event: Evaluated) -> bool:
        """Whether the present stage has reached its score, in its own environment."""
        stage = self.plan.stages[state.stage]
        if stage.ends is None or stage.ends.score is None:
            return False
        reached = event.mean_reward_total
        if stage.env is not self.plan.env:
            reached = mean(episode.reward for episode in self._play(stage.env, stage.env.state(), "eval"))
            log.info("The stage's score in %s: %s of %s", stage.env.name, reached, stage.ends.score)
        return reached is not None and reached >= stage.ends.score

    @staticmethod
    def results(episodes: Sequence[Episode]) -> tuple[Result, ...]:
        return tuple(Result(instance_id=e.instance_id, reward=e.reward, resolved=e.resolved) for e in episodes)

    def _splits(self) -> list[HeldOutSplit]:
        return ["eval", "test"] if "test" in self.plan.held_out else ["eval"]

    def _evaluate(
        self, state: RunState, step: int, splits: Sequence[HeldOutSplit], *, needed: bool
    ) -> tuple[Evaluations, RunState]:
        found, env = [], self.plan.env
        model = f"{self.workers.worker.local.resolved.name} after {step} step{'s' * (step != 1)}"
        for split in splits:
            started = time.perf_counter()
            episodes = [e.replace(step=step, split=split) for e in self._play(env, self.plan.first_env_state, split)]
            conditions = self.plan.held_out[split].conditions.replace(model=model, run_id=self.run_id)
            event = evaluation(step, split, episodes, conditions).replace(
                metrics=env.summarize(episodes), seconds=time.perf_counter() - started
            )
            if event.mean_reward_total is None and needed:
                raise DarlError(f"Every episode on tasks.{split} was a fault: {episodes[0].error}")
            log.info("%s at step %d: %s", split, step, one_line(event))
            state = state.replace(last_seconds=state.last_seconds | {split: event.seconds})
            now = _Scores(self.results(episodes), conditions)
            if step:
                event = _compared(event, _Scores(state.baseline[split], state.conditions[split]), now)
            else:
                state = state.replace(
                    baseline=state.baseline | {split: now.rows}, conditions=state.conditions | {split: conditions}
                )
            found.append((event, episodes))
        return found, state

    def _play(self, env: Environment, env_state: Mapping[str, Any], split: str) -> list[Episode]:
        tasks = self.plan.held_out[split].tasks
        jobs = [Job(task, group=group) for group, task in enumerate(tasks)]
        return score(env, self.grader, tasks, self.workers.do(Worker.play, env.config.env.name, env_state, jobs))


def _compared(event: Evaluated, baseline: _Scores, now: _Scores) -> Evaluated:
    if comparison := compare_evaluations(baseline, now):
        log.info("Against step 0: %s", describe(comparison))
        return event.replace(versus_baseline=comparison)
    reason = f"This step cannot be compared with step 0, as {why_not_comparable(baseline, now)}."
    log.warning("%s", reason)
    return event.replace(not_compared=reason)
