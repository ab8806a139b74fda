"""What a run plays: its stages and held-out sets, loaded and checked before the model is."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import PurePath
from typing import Any

from deepagents_rl.agent.evaluate import Evaluator, HeldOutSplit, choose_held_out, rules_of
from deepagents_rl.agent.task_sets import gradable, prepare
from deepagents_rl.cache import digest
from deepagents_rl.config import Config, with_values
from deepagents_rl.config.training import StageConfig
from deepagents_rl.envs import make_env
from deepagents_rl.envs.base import Environment
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.grading.graders.base import Grader
from deepagents_rl.grading.graders.split import SplitGrader
from deepagents_rl.records import Task
from deepagents_rl.runs.conditions import Conditions
from deepagents_rl.runs.scores.stats import detectable_gain
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks import check_disjoint
from deepagents_rl.tasks.identity import row_digest
from deepagents_rl.tasks.sources.fetching import freeze
from deepagents_rl.train.state import RunState

log = logging.getLogger(__name__)

_PREPARED = 32
"""Training tasks of each stage that are fetched up front. The rest are fetched when drawn."""


@dataclass(frozen=True)
class TrainingStage:
    """One environment on one set of training tasks."""

    env: Environment
    tasks: Mapping[str, Task]
    ends: StageConfig | None
    """None for the last stage."""
    name: str = "tasks.train"
    """For messages."""
    more: Callable[[], Sequence[Task]] = list
    """The tasks that the home grader adds."""

    @cached_property
    def drawn_from(self) -> Mapping[str, Task]:
        """First needed when the stage begins, so that no earlier one waits for the home grader."""
        return {**self.tasks, **{task.instance_id: task for task in self.more()}}


@dataclass(frozen=True)
class TrainingPlan:
    """All that a run plays, from its first step to its last."""

    stages: tuple[TrainingStage, ...]
    held_out: Mapping[HeldOutSplit, Evaluator]
    """By split. They are played in the last stage's environment, so that every evaluation compares with step 0."""
    total_steps: int
    training: Conditions = field(default_factory=Conditions)
    """The rules of training, with a digest for each stage's set of tasks."""
    first_env_state: Mapping[str, Any] = field(default_factory=dict)
    """Held-out tasks are always posed as at step 0, even by an environment whose prompts change in training."""
    reserved: Sequence[Sequence[Task]] = ()
    """All the tasks of `tasks.eval` and `tasks.test`, played or not. No demonstration may be of one."""

    @property
    def env(self) -> Environment:
        return self.stages[-1].env

    def projects(self) -> dict[str, int]:
        """How many training tasks each project has. A folder counts by its name alone."""
        sources = {name: task.sdist or task.repo for stage in self.stages for name, task in stage.tasks.items()}
        names = (source if source.count("/") < 2 else PurePath(source).name for source in sources.values() if source)
        return dict(Counter(names).most_common())


def make_envs(config: Config, sandbox: Sandbox) -> list[Environment]:
    """One for each stage, the last included. Stages with the same environment share it."""
    make = cache(lambda name: make_env(with_values(config, {"env.name": name}), sandbox))
    return [make(stage.env) for stage in config.all_stages()]


def load_plan(
    config: Config, envs: list[Environment], grader: Grader | None, secrets: Secrets, resumed: RunState | None
) -> TrainingPlan:
    """`envs` must be as `make_envs` gave them, with nothing learnt or restored."""
    load = cache(lambda env, spec: env.load_tasks(spec))
    main = envs[-1]
    specs: dict[HeldOutSplit, str | None] = {"eval": config.tasks.eval, "test": config.tasks.test}
    loaded = {split: load(main, spec) for split, spec in specs.items() if spec}
    named = {f"tasks.{split}": tasks for split, tasks in loaded.items()}

    stages, contents = [], {}
    for number, (env, (_, spec, ends)) in enumerate(zip(envs, config.all_stages(), strict=True), 1):
        name = f"stage {number}" if ends else "tasks.train"
        tasks = load(env, spec)
        check_disjoint({name: tasks, **named})
        ready = gradable(env, grader, tasks, name)
        stage = TrainingStage(env, {task.instance_id: task for task in ready}, ends, name)
        if isinstance(grader, SplitGrader):
            stage = replace(stage, more=partial(grader.add, [t for t in tasks if t.instance_id not in stage.tasks]))
        stages.append(stage)
        contents[f"the tasks in {name}"] = _content(tasks, ready)
    held_out = {split: _held_out(main, grader, split, tasks, secrets, resumed) for split, tasks in loaded.items()}

    counts = {"train": stages[-1].tasks, **{str(split): chosen.tasks for split, chosen in held_out.items()}}
    log.info("Preparing tasks: %s", ", ".join(f"{len(tasks)} {name}" for name, tasks in counts.items()))
    prepare(main, [task for chosen in held_out.values() for task in chosen.tasks])
    for stage in stages:
        prepare(stage.env, list(stage.tasks.values())[:_PREPARED])
    log.info("%s", _power(held_out.get("test") or held_out["eval"]))
    steps = config.train.total_steps(len(stages[-1].tasks))
    rules = {rule: value for env in envs for rule, value in rules_of(env, secrets).items()}
    rules |= {"train.temperature": config.train.temperature, "train.top_p": config.train.top_p}
    training, reserved = Conditions(rules=rules, tasks=contents), tuple(loaded.values())
    return TrainingPlan(tuple(stages), held_out, steps, training, deepcopy(main.state()), reserved)


def _content(tasks: list[Task], ready: list[Task]) -> str:
    """A digest of a training set. A commit counts by its name, so that none is fetched before it is drawn."""
    return digest(sorted(map(row_digest, tasks)), sorted(freeze(ready).values()))


def _held_out(
    env: Environment,
    grader: Grader | None,
    split: HeldOutSplit,
    loaded: list[Task],
    secrets: Secrets,
    resumed: RunState | None,
) -> Evaluator:
    """A resumed run keeps to the tasks that it began with: it may have trained on any other."""
    if resumed and split not in resumed.baseline:
        raise InputError(f"tasks.{split} was not set when this run began. Use `darl eval` on it, or start a new run.")
    earlier = {result.instance_id for result in resumed.baseline[split]} if resumed else set()
    chosen = choose_held_out(env, grader, split, loaded, secrets, earlier)
    if not chosen.tasks:
        raise DarlError(f"tasks.{split} has none of the tasks that this run began with. Set it back, or start anew.")
    log.info("%s", chosen.conditions.plan(f"tasks.{split}"))
    return chosen


def _power(evaluator: Evaluator) -> str:
    split, size = evaluator.split, len(evaluator.tasks)
    gain, tasks = detectable_gain(size), f"{size} task{'s' * (size != 1)}"
    if gain >= 1:
        return f"With {tasks}, tasks.{split} is too small to prove any gain in the share resolved."
    return f"With {tasks}, tasks.{split} can reliably detect a gain of {gain:.0%} in the share resolved, not less."
