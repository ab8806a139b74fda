"""What a run's model is held to: its own evaluation at step 0, and methods that learn nothing."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial

from deepagents_rl.agent.baselines import baseline_policy, fitting_baselines
from deepagents_rl.agent.evaluate import Evaluator, HeldOutSplit
from deepagents_rl.agent.loop import play
from deepagents_rl.model.load import LocalModel
from deepagents_rl.records import Episode
from deepagents_rl.runs.conditions import Conditions, changed_rules, changed_tasks, listed
from deepagents_rl.runs.events import Evaluated
from deepagents_rl.runs.scores.comparing import Contrast, Evaluation
from deepagents_rl.runs.scores.stats import compare, describe
from deepagents_rl.train.plan import TrainingPlan
from deepagents_rl.train.state import RunState, TaskResult

log = logging.getLogger(__name__)


def recorded(state: RunState, event: Evaluated, episodes: Sequence[Episode]) -> RunState:
    """The state with this evaluation as its split's baseline."""
    return state.replace(
        baseline=state.baseline | {event.split: tuple(map(TaskResult.of, episodes))},
        conditions=state.conditions | {event.split: event.conditions or Conditions()},
    )


def compared(state: RunState, event: Evaluated, episodes: Sequence[Episode]) -> Evaluated:
    """The event with its comparison with the baseline, or with the reason that there is none."""
    before = Evaluation(state.baseline[event.split], state.conditions[event.split])
    now = Evaluation(episodes, event.conditions or Conditions())
    pair = Contrast(before, now)
    if comparison := pair.comparison:
        log.info("Against step 0: %s", describe(comparison))
        return event.replace(versus_baseline=comparison)
    reason = f"This step cannot be compared with step 0, as {pair.obstacle}."
    log.warning("%s", reason)
    return event.replace(not_compared=reason)


def with_trivial(
    state: RunState, evaluator: Evaluator, event: Evaluated, episodes: Sequence[Episode]
) -> tuple[RunState, Evaluated]:
    """Compare with the methods that fit the tasks. Each plays them once, and again if a resume drops its results."""
    env, split = evaluator.env, evaluator.split
    results, comparisons = dict(state.trivial.get(split, {})), {}
    for name in fitting_baselines(env, evaluator.tasks) if env.config.eval.baselines else ():
        if name not in results:
            log.info("Playing tasks.%s with %s, which learns nothing.", split, name)
            _, played = evaluator.evaluate(partial(play, env, baseline_policy(name, env)), 0)
            results[name] = tuple(map(TaskResult.of, played))
        if comparison := compare(results[name], episodes):
            log.info("Against %s: %s", name, describe(comparison))
            comparisons[name] = comparison
    return state.replace(trivial=state.trivial | {split: results}), event.replace(versus_trivial=comparisons)


def outdated_splits(state: RunState, plan: TrainingPlan) -> list[HeldOutSplit]:
    """The splits whose baseline is not known to have been played under the present rules and tasks."""

    def holds(was: Conditions, now: Conditions) -> bool:
        return bool(was.tasks) and not changed_rules(was, now) and not changed_tasks(was, now)

    return [split for split, now in plan.held_out.items() if not holds(state.conditions[split], now.conditions)]


def training_changes(state: RunState, plan: TrainingPlan) -> str:
    """Which rules and training tasks differ from those that the state was saved under. Empty if none do."""
    was, now = state.training or state.conditions["eval"], plan.training
    return ", ".join(filter(None, [listed(changed_rules(was, now)), *changed_tasks(was, now)]))


def starting_adapter(local: LocalModel) -> str:
    """A digest of the adapter that `model.id` names, if it names one: its folder or revision may be written again."""
    if local.resolved.adapter is None:
        return ""
    digest = hashlib.sha256()
    for _, weight in sorted(local.trainable().items()):
        digest.update(weight.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
