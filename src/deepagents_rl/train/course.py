"""What a run plays: its stages and held-out sets, loaded and checked before the model is."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from deepagents_rl.agent.task_sets import gradable, prepare, subset
from deepagents_rl.config import Config, with_values
from deepagents_rl.config.training import StageConfig
from deepagents_rl.envs import make_env
from deepagents_rl.envs.base import Environment
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.grading.base import Grader
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import check_disjoint
from deepagents_rl.train.state import RunState

log = logging.getLogger(__name__)

_PREPARED = 32
"""Training tasks of each stage that are fetched up front. The rest are fetched when drawn."""


@dataclass(frozen=True)
class Stage:
    env: Environment
    tasks: Mapping[str, Task]
    ends: StageConfig | None
    """None for the last stage."""


@dataclass(frozen=True)
class Course:
    stages: tuple[Stage, ...]
    held_out: Mapping[str, list[Task]]
    """By split. They are played in the last stage's environment, so that every evaluation compares with step 0."""
    total_steps: int

    @property
    def env(self) -> Environment:
        return self.stages[-1].env


def make_envs(config: Config, sandbox: Sandbox) -> list[Environment]:
    """One for each stage, the last included. Stages with the same environment share it."""
    make = cache(lambda name: make_env(with_values(config, {"env.name": name}), sandbox))
    return [make(leg.env) for leg in config.legs()]


def load_course(config: Config, envs: list[Environment], grader: Grader | None, resumed: RunState | None) -> Course:
    load = cache(lambda env, spec: env.load_tasks(spec))
    main = envs[-1]
    specs = {"eval": config.tasks.eval, "test": config.tasks.test}
    held_out = {split: load(main, spec) for split, spec in specs.items() if spec}
    named = {f"tasks.{split}": tasks for split, tasks in held_out.items()}

    stages = []
    for number, (env, (_, spec, ends)) in enumerate(zip(envs, config.legs(), strict=True), 1):
        name = f"stage {number}" if ends else "tasks.train"
        tasks = load(env, spec)
        check_disjoint({name: tasks, **named})
        stages.append(Stage(env, {task.instance_id: task for task in gradable(env, grader, tasks, name)}, ends))

    for split, tasks in held_out.items():
        held_out[split] = gradable(main, grader, tasks, f"tasks.{split}")
        if resumed:
            held_out[split] = _as_at_baseline(held_out[split], split, resumed)
        elif split == "eval":
            held_out[split] = subset(held_out[split], config.eval.limit)

    log.info(
        "Preparing tasks: %s", ", ".join(f"{len(t)} {s}" for s, t in {"train": stages[-1].tasks, **held_out}.items())
    )
    prepare(main, [task for tasks in held_out.values() for task in tasks])
    for stage in stages:
        prepare(stage.env, list(stage.tasks.values())[:_PREPARED])
    steps = config.train.steps
    if config.train.epochs:
        steps = math.ceil(config.train.epochs * len(stages[-1].tasks) / config.train.groups_per_step)
    return Course(tuple(stages), held_out, steps)


def _as_at_baseline(tasks: list[Task], split: str, resumed: RunState) -> list[Task]:
    if split not in resumed.baseline:
        raise InputError(f"tasks.{split} was not set when this run began. Use `darl eval` on it, or start a new run.")
    wanted = {result.instance_id for result in resumed.baseline[split]}
    same = [task for task in tasks if task.instance_id in wanted]
    if not same:
        raise DarlError(f"tasks.{split} has none of the tasks that this run began with. Set it back, or start anew.")
    if len(same) < len(wanted):
        log.warning("tasks.%s: only %d of the baseline's %d tasks can be played now.", split, len(same), len(wanted))
    return same
