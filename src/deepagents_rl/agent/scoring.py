"""From played attempts to scored episodes, with one call to the grader for the lot."""

import math
from collections.abc import Sequence

from deepagents_rl.agent.loop import Attempt, TurnListener, play
from deepagents_rl.agent.policy import Job, Policy
from deepagents_rl.envs.base import Environment
from deepagents_rl.envs.registry import with_own_reward
from deepagents_rl.errors import InputError
from deepagents_rl.grading.graders.base import Grader, Submission
from deepagents_rl.records import Episode, Status, Stop, Task, Verdict


def score(env: Environment, grader: Grader | None, tasks: Sequence[Task], attempts: Sequence[Attempt]) -> list[Episode]:
    """Score each attempt at the task in the same position. `grader` may be None if `env` needs none."""
    submissions = {
        index: Submission(task, attempt.outcome.patch)
        for index, (task, attempt) in enumerate(zip(tasks, attempts, strict=True))
        if attempt.outcome and attempt.outcome.needs_tests
    }
    verdicts: dict[int, Verdict] = {}
    if submissions:
        if grader is None:
            raise TypeError(f"The {env.name} environment asks for tests, so its needs_grader must be true.")
        verdicts = dict(zip(submissions, grader.grade(list(submissions.values())), strict=True))
    return [_scored(env, tasks[index], attempt, verdicts.get(index)) for index, attempt in enumerate(attempts)]


def run_episodes(
    env: Environment,
    policy: Policy,
    grader: Grader | None,
    jobs: Sequence[Job],
    on_turn: TurnListener | None = None,
) -> list[Episode]:
    """Play and score, for callers that do not train."""
    return score(env, grader, [job.task for job in jobs], list(play(env, policy, jobs, on_turn)))


def _scored(env: Environment, task: Task, attempt: Attempt, verdict: Verdict | None) -> Episode:
    outcome = attempt.outcome
    if outcome is None:
        return attempt.episode
    episode = attempt.episode.replace(patch=outcome.patch, verdict=verdict, failure=outcome.failure)
    if verdict and verdict.status is Status.FAULT:
        return episode.replace(stop=Stop.FAULT, error=verdict.error)
    result = env.score(task, outcome, verdict)
    if not math.isfinite(result.reward):  # it would spoil the whole group, and every mean
        raise InputError(f"env.name: {env.name} scored {task.instance_id} {result.reward}. Return a finite reward.")
    episode = episode.replace(
        reward=result.reward,
        reward_parts=result.parts,
        resolved=result.resolved,
        metrics=outcome.metrics | result.metrics,
    )
    return with_own_reward(env.config, task, episode)
