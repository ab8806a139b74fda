"""Taking up a saved run, whose settings and tasks may have changed since."""

import hashlib
import logging
from pathlib import Path

from deepagents_rl.model.load import LocalModel
from deepagents_rl.runs.scores.comparing import changed_rules, changed_tasks, listed
from deepagents_rl.runs.stored_conditions import first_conditions
from deepagents_rl.train import checkpoints
from deepagents_rl.train.distributed.workers import Worker
from deepagents_rl.train.trainer import Run

log = logging.getLogger(__name__)


def resume_run(run: Run, saved: Path) -> None:
    """Load the saved weights. First, while the workers hold the starting ones, renew a baseline that is outdated."""
    log.info("Resuming after step %d, from %s", run.state.step, saved)
    weights, optimizer = checkpoints.read_weights(saved)
    if not run.state.conditions:  # release 0.1.0 kept only the config
        run.state = run.state.replace(conditions=dict.fromkeys(run.state.baseline, first_conditions(run.layout)))
    if not (run.state.final and run.state.step >= run.plan.total_steps):
        _mark_changes(run)
        _renew_baseline(run)
    run.workers.do(Worker.restore, weights, optimizer)
    checkpoints.publish_adapter(run.layout)
    for stage in run.plan.stages:
        stage.env.restore(run.state.env_states.get(stage.env.config.env.name, stage.env.state()))


def starting_adapter(local: LocalModel) -> str:
    """A digest of the adapter that `model.id` names, if it names one: its folder or revision may be written again."""
    if local.resolved.adapter is None:
        return ""
    digest = hashlib.sha256()
    for _, weight in sorted(local.trainable().items()):
        digest.update(weight.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _mark_changes(run: Run) -> None:
    state, now = run.state, run.plan.training
    was = state.training or state.conditions["eval"]
    changes = [listed(changed_rules(was, now)), *changed_tasks(was, now)]
    if changed := ", ".join(filter(None, changes)):
        run.reporter.notice(
            state.step,
            f"Changed since step {state.step} was saved: {changed}. Training rewards from here on do not compare "
            "with earlier ones.",
        )
        state = state.replace(rule_changes=state.rule_changes + 1)
    run.state = state.replace(training=now)


def _renew_baseline(run: Run) -> None:
    if not (splits := run.evaluator.outdated(run.state)):
        return
    step, names = run.state.step, " and ".join(f"tasks.{split}" for split in splits)
    cause = f"The rules or the tasks of {names} may not be those of step 0"
    if starting_adapter(run.workers.worker.local) != run.state.starting_adapter:
        run.reporter.notice(step, f"{cause}, and step 0 cannot be played again, as model.id's adapter may differ too.")
    else:
        run.reporter.notice(step, f"{cause}, so the starting model plays them again as the new baseline.")
        evaluations, run.state = run.evaluator.renew_baseline(run.state, splits)
        for event, episodes in evaluations:
            run.reporter.emit(event, episodes)
    if "eval" in splits:
        run.state = run.state.replace(score_breaks=(*run.state.score_breaks, step))
