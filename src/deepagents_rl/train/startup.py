"""Starting or resuming a run. Everything that can be checked is checked before the model loads."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from deepagents_rl.config import Config, dump_config, with_values
from deepagents_rl.errors import InputError
from deepagents_rl.grading import open_grader
from deepagents_rl.hub.store import HubStore
from deepagents_rl.model.hardware import find_hardware
from deepagents_rl.model.load import ResolvedModel
from deepagents_rl.model.memory import describe
from deepagents_rl.runs.folder import RunFolder, check_free, locked
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.scores.stats import detectable_gain
from deepagents_rl.sandbox import Sandbox, protected_files
from deepagents_rl.secrets import Secrets, needed_secrets
from deepagents_rl.tasks.sources.fetching import frozen_sources
from deepagents_rl.textfiles import read_text, write_atomically
from deepagents_rl.tracking.remote import open_trackers
from deepagents_rl.train import checkpoints
from deepagents_rl.train.distributed.workers import lead
from deepagents_rl.train.plan import load_plan, make_envs
from deepagents_rl.train.reporter import RunReporter
from deepagents_rl.train.resuming import resume_run, starting_adapter
from deepagents_rl.train.sft import scripts_for
from deepagents_rl.train.smoke import smoke_config, smoke_test
from deepagents_rl.train.state import RunState
from deepagents_rl.train.trainer import Run

log = logging.getLogger(__name__)


def train(config: Config, secrets: Secrets, out: Path | None = None, *, resume: bool = False) -> Path:
    """Run GRPO, and give the run folder. With `resume`, go on from the folder's or the Hub's state if there is one."""
    secrets.require(needed_secrets(config, secrets))
    hardware = find_hardware()
    config = hardware.settle(config)
    smoke = config.run.mode == "smoke"
    if smoke:
        config, resume = smoke_config(config), False
    layout = RunLayout(out or Path("runs", config.run.name))
    token = secrets.get("HF_TOKEN")
    check_free(layout, resume=resume)

    with ExitStack() as stack:
        stack.enter_context(locked(layout.root))
        hub = None
        if config.hub.repo_id:
            hub = HubStore(config.hub.repo_id, token, config.run.name, layout, secrets, smoke=smoke)
            if resume and hub.restore():
                log.info("Fetched the state of %s from %s", config.run.name, config.hub.repo_id)
        folder = RunFolder(layout, config.run.name, secrets)
        stack.enter_context(folder.logging(config.run.log_level))
        saved = layout.latest_state()
        state = checkpoints.read_state(saved) if saved else None
        if state:
            _check_same_run(state, config)
        elif layout.adapter.exists():
            raise InputError(f"{layout.root} holds a run's adapter, but no state to go on from. Choose another --out.")
        if hub:
            hub.connect()

        stack.enter_context(frozen_sources())
        protected = protected_files(config, secrets)
        sandbox = Sandbox(config.sandbox, protected, config.grader)
        log.log(logging.INFO if sandbox.can_execute else logging.WARNING, "%s", sandbox.explanation)
        envs, grader = make_envs(config, sandbox), None
        if any(env.needs_grader for env in envs):
            grader = stack.enter_context(open_grader(config.grader, sandbox, secrets.get("SWE_GRADER_TOKEN")))
        stack.callback(sandbox.interrupt)
        plan = load_plan(config, envs, grader, secrets, state)
        warm_start = scripts_for(config, plan) if config.sft.examples and not (state and state.step) else []
        split = "test" if "test" in plan.held_out else "eval"
        log.info("%s", _power(split, len(plan.held_out[split].tasks)))

        workers = stack.enter_context(lead(_pinned(config, layout) if state else config, sandbox, protected, token))
        local = workers.worker.local
        log.info("%s", "; ".join(describe(local.plan, hardware)))
        if not state:
            write_atomically(layout.resolved_model, json.dumps(local.resolved.model_dump(), indent=1) + "\n")
        folder.rewind(state.log_sizes if state else {}, state.step if state else -1)
        folder.write_config(dump_config(config), state.step if state else None)

        trackers = stack.enter_context(open_trackers(config, secrets, run_id=folder.run_id, folder=layout.root))
        reporter = RunReporter(folder, trackers, hub)
        state = state or RunState(
            identity=_identity(config), starting_adapter=starting_adapter(local), training=plan.training
        )
        run = Run(config, plan, workers, grader, reporter, state)
        if saved:
            resume_run(run, saved)
        if smoke:
            smoke_test(run, warm_start)
        else:
            run.train(warm_start)
    return layout.root


def _identity(config: Config) -> dict[str, Any]:
    return {
        "run.name": config.run.name,
        "model.id": config.model.id,
        "model.quantize": config.model.quantize,
        "model.lora_rank": config.model.lora_rank,
        "env.name": config.env.name,
        "train.seed": config.train.seed,
        "stages": [stage.env for stage in config.stages],
    }


def _check_same_run(state: RunState, config: Config) -> None:
    now = _identity(config)
    changed = [f"{key} was {was!r} and is {now[key]!r}" for key, was in state.identity.items() if now[key] != was]
    if changed:
        raise InputError(
            f"This is not the run that was saved: {'; '.join(changed)}. Set it back, or start a new run with another "
            "run.name and --out."
        )


def _pinned(config: Config, layout: RunLayout) -> Config:
    """A resumed run loads the very model that it began with."""
    resolved = ResolvedModel.model_validate_json(read_text(layout.resolved_model))
    return with_values(config, {"model.id": resolved.name})


def _power(split: str, size: int) -> str:
    gain, tasks = detectable_gain(size), f"{size} task{'s' * (size != 1)}"
    if gain >= 1:
        return f"With {tasks}, tasks.{split} is too small to prove any gain in the share resolved."
    return f"With {tasks}, tasks.{split} can reliably detect a gain of {gain:.0%} in the share resolved, not less."
