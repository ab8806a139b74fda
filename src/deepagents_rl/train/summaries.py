"""What a run says of a step or an evaluation: its metrics, its line in the log, and its file."""

import json
from collections.abc import Sequence
from statistics import fmean

from deepagents_rl.envs.base import Environment
from deepagents_rl.model.memory import GB
from deepagents_rl.records import Episode
from deepagents_rl.runs.events import Evaluated, StepDone
from deepagents_rl.runs.summary import rollout_metrics
from deepagents_rl.train.evaluation import Evaluator
from deepagents_rl.train.grpo.groups import has_signal, is_flat, rewards
from deepagents_rl.train.schedule import duration
from deepagents_rl.train.state import RunState
from deepagents_rl.train.step import Stepped


def step_event(done: Stepped, state: RunState, env: Environment, peak_bytes: int) -> StepDone:
    """`state` is the one after the step."""
    episodes = done.episodes
    taught = sum(len(rewards(group)) for group in done.groups if has_signal(group))
    metrics = {
        **rollout_metrics(episodes),
        **{f"env/{name}": value for name, value in env.summarize(episodes).items()},
        **done.update.metrics,
        "train/stage": done.stage,
        "train/rule_changes": state.rule_changes,
        "train/flat_groups": fmean(map(is_flat, done.groups)),
        "train/gradient_share": taught / len(episodes),
        "train/skipped_steps": state.skipped_steps,
        "train/episodes_per_hour": len(episodes) * 3600 / done.seconds["total"],
        "train/peak_memory_gb": peak_bytes / GB,
    }
    reward = metrics.get("rollout/reward_total")
    return StepDone(step=state.step, loss=done.update.loss, reward=reward, metrics=metrics, seconds=done.seconds)


def step_line(event: StepDone, done: Stepped, total_steps: int, seconds_left: float) -> str:
    parts = (
        f"step {event.step}/{total_steps}",
        "reward -" if event.reward is None else f"reward {event.reward:.3f}",
        f"resolved {sum(episode.resolved for episode in done.episodes)}/{len(done.episodes)}",
        f"groups with a gradient {sum(map(has_signal, done.groups))}/{len(done.groups)}",
        f"{done.seconds['total']:.0f}s",
        f"about {duration(seconds_left)} left",
    )
    return "  ".join(parts)


def evaluation_file(evaluations: Sequence[tuple[Evaluated, list[Episode]]]) -> str:
    """`ckpt_eval_step_N.json`: the first split with its tasks' results, and any other under its name."""
    summary, *others = (event.model_dump() for event, _ in evaluations)
    summary |= {"tasks": [result.model_dump() for result in Evaluator.results(evaluations[0][1])]}
    summary |= {other["split"]: other for other in others}
    return json.dumps(summary, indent=1) + "\n"
