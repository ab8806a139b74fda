"""The hours and the memory that a run would take on Kaggle. docs/recipes.md gives the method."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from deepagents_rl.config import Config
from deepagents_rl.model.memory import GB, Footprint, plan_memory
from deepagents_rl.model.profiles import Device
from deepagents_rl.model.sizes import BLOCK
from deepagents_rl.train.schedule import EVALUATION_SHARE

T4_BYTES = int(14.56 * GB)
T4 = Device("Tesla T4", "t4", int(0.9 * T4_BYTES))
GPUS, GRADER_WORKERS = 2, 2
T4_FLOPS = 24e12
PREFILL_SHARE, TRAINING_SHARE = 0.34, 0.31
"""Of the matrix rate, with attention not counted, as benchmarks/step.py measures it."""
TOKENS_PER_PASS = 1.4
"""What an episode gets from one decoding pass."""
LAYER_S = {True: 2 * 0.042 / 36, False: 2 * 0.054 / 36}
"""One layer of one decoding pass, from dense weights or from NF4."""
START_S = 1800
PILOT_S = 1800
BLIND_TRY_S = 0.25
"""A test run of a second, on each of four cores."""
SEARCH_S = 2
"""To check out one task's commit and rank its files."""


class MeanEpisode(NamedTuple):
    """The assumed mean episode. `written` and `observed` are tokens a turn."""

    prompt: int
    turns: int
    written: int
    observed: int
    tools_s: float
    grading_s: float

    @property
    def own_tokens(self) -> int:
        return self.turns * (self.written + self.observed)


CHOOSE = MeanEpisode(prompt=1200, turns=1, written=25, observed=0, tools_s=0, grading_s=0)
LOCALIZE = MeanEpisode(prompt=1500, turns=4, written=50, observed=400, tools_s=5, grading_s=0)
PLANTED = MeanEpisode(prompt=1500, turns=8, written=60, observed=300, tools_s=10, grading_s=2)
REAL = MeanEpisode(prompt=2000, turns=14, written=80, observed=400, tools_s=10, grading_s=14)


class RunEstimate:
    """Seconds on a kernel's two T4s. `model` is its config, and `sizes` has the number of tasks in each spec."""

    def __init__(self, config: Config, model: Any, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.config = config = T4.settle(config)
        self.steps = config.train.total_steps(sizes[config.tasks.train])
        self._evaluated = config.eval.played(sizes[config.tasks.eval])
        self.plan = plan_memory(model, config, T4)
        forward_s = 2 * Footprint(model, config).projections / T4_FLOPS
        self._prefill_s = forward_s / PREFILL_SHARE
        self._training_s = forward_s / TRAINING_SHARE * (3 if self.plan.checkpointing else 2)
        self._pass_s = model.get_text_config().num_hidden_layers * LAYER_S[self.plan.merge]

    def total(self) -> float:
        config, stages = self.config, self._stages()
        held_out = self._evaluation(config.tasks.eval, self._evaluated)
        if config.run.mode == "smoke":
            return START_S + 2 * self.step(stages[0][0]) + 2 * self._evaluation(config.tasks.eval, 2)
        if config.run.mode == "pilot":
            return START_S + PILOT_S
        demonstration = sum(shape.prompt + shape.own_tokens for shape, _ in stages) / len(stages)
        training = config.sft.examples * config.sft.epochs * demonstration * self._training_s / GPUS
        training += sum(steps * self.step(shape) for shape, steps in stages)
        least = (3 if config.sft.examples else 2) * held_out
        evaluating = max(least, training * EVALUATION_SHARE / (1 - EVALUATION_SHARE))
        testing = 2 * self._evaluation(test, self.sizes[test]) if (test := config.tasks.test) else 0
        blind = self._blind(config.tasks.eval, self._evaluated) + (self._blind(test, self.sizes[test]) if test else 0)
        return START_S + training + evaluating + testing + blind + self._searching()

    def step(self, shape: MeanEpisode) -> float:
        """With every refill used, and a backward pass for as many groups as the step first drew."""
        size, groups, refills = self.config.train.group_size, self.config.train.groups_per_step, self._refills
        playing = sum(self._rollout(shape, count, size) for count in (groups, refills))
        backward = groups * (shape.prompt + size * shape.own_tokens) * self._training_s / GPUS
        grading = (groups + refills) * size * shape.grading_s / GRADER_WORKERS
        return playing + backward + grading

    def _shape(self, env: str, spec: str) -> MeanEpisode:
        if env == "localize":
            return CHOOSE if self.config.env.only_chooses else LOCALIZE
        return REAL if spec.startswith("hf:") else PLANTED

    def _searching(self) -> float:
        """Once for each task that is met, while the GPUs wait."""
        config = self.config
        if config.env.name != "localize" or not config.env.localize.candidates:
            return 0.0
        drawn = min(config.sft.examples + self.steps * config.train.groups_per_step, self.sizes[config.tasks.train])
        return SEARCH_S * (drawn + self._evaluated + (self.sizes[config.tasks.test] if config.tasks.test else 0))

    @property
    def _refills(self) -> int:
        return self.config.curriculum.refills

    def _stages(self) -> list[tuple[MeanEpisode, int]]:
        config = self.config
        early = [
            (self._shape(stage.env, stage.tasks), stage.ends.steps or 0) for stage in config.all_stages() if stage.ends
        ]
        left = max(self.steps - bool(config.sft.examples) - sum(steps for _, steps in early), 0)
        return [*early, (self._shape(config.env.name, config.tasks.train), left)]

    def _rollout(self, shape: MeanEpisode, tasks: int, size: int) -> float:
        slots = min(self.plan.batch_size, self.plan.cache_blocks * BLOCK / (shape.prompt / size + shape.own_tokens))
        batches = max(tasks * size / GPUS / slots, 1)
        prefill = tasks * (shape.prompt + size * shape.turns * shape.observed) * self._prefill_s / GPUS
        passes = (batches + 1) * shape.turns * shape.written / TOKENS_PER_PASS  # the longest episode ends last, alone
        return prefill + passes * self._pass_s + batches * shape.tools_s if tasks else 0

    def _blind(self, spec: str, tasks: int) -> float:
        """The baseline for planted bugs, if it never finds the fix."""
        plays = self.config.eval.baselines and self._shape(self.config.env.name, spec) is PLANTED
        return plays * tasks * (self.config.env.max_turns * BLIND_TRY_S + PLANTED.grading_s / GRADER_WORKERS)

    def _evaluation(self, spec: str, tasks: int) -> float:
        shape = self._shape(self.config.env.name, spec)
        return self._rollout(shape, tasks, 1) + tasks * shape.grading_s / GRADER_WORKERS
