"""Settings for the run, the model and the optimiser."""

import math
import tomllib
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from deepagents_rl.config.section import Section

DEFAULT_MODELS = (
    "Qwen/Qwen2.5-Coder-1.5B-Instruct",
    "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "google/gemma-2-2b-it",
)
_Upper = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
_Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class RunConfig(Section):
    """`[run]`: the run's name, mode and time limit."""

    name: str = Field(default="default", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=64)
    """Names the run's folder and its state on the Hub. On Kaggle, the same name resumes."""
    mode: Annotated[Literal["full", "smoke", "pilot"], _Lower] = "full"
    """`smoke` checks the machinery in a few minutes. `pilot` says in half an hour whether the run is worth making."""
    time_limit_s: PositiveFloat | None = None
    """Wall-clock seconds that this process has. The run stops early enough for a last checkpoint."""
    save_state_every_s: PositiveFloat = 1800
    """Seconds between saves of the resume state, which need no evaluation."""
    log_level: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], _Upper] = "INFO"
    """How much the terminal and `run.log` show."""


class ModelConfig(Section):
    """`[model]`: the base model, its precision and its adapter."""

    id: str | None = None
    """A Hub model, a local folder or an adapter; `owner/name@revision` pins one. Unset: the first default to load."""
    quantize: Literal["auto", "nf4", "none"] = "auto"
    """`auto` is NF4 on a GPU, and none on a CPU, where NF4 is slower."""
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"
    """The precision of computation; `auto` follows the device's profile. Adapters are always float32."""
    lora_rank: PositiveInt = 16
    """The adapter's rank on every projection outside a mixture's experts. Its alpha is twice this."""
    memory_gb: PositiveFloat | None = None
    """Memory that batch sizes are chosen to fit. Unset: 90% of the GPU, or half of the machine's RAM."""


def _joined(value: Any) -> Any:
    """A list of task sources, also as the text that `--set` gives, becomes the one spec that has commas."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = tomllib.loads(f"value = {value}")["value"]
    return ",".join(value) if value and isinstance(value, list) and all(isinstance(v, str) for v in value) else value


class TasksConfig(Section):
    """`[tasks]`: the tasks to train on, and those that are held out."""

    train: str = "hf:SWE-bench/SWE-bench_Lite:dev"
    """Tasks to train on: `PATH`, `PATH:split`, `hf:owner/name:split` or `ready:train`, or a list of these."""
    eval: str = "hf:SWE-bench/SWE-bench_Lite:test"
    """Held-out tasks, run before each checkpoint."""
    test: str | None = None
    """A larger held-out set, run on the base and final models only."""

    _lists = field_validator("train", "eval", "test", mode="before")(_joined)


class TrainConfig(Section):
    """`[train]`: GRPO's sampling and optimiser."""

    steps: PositiveInt = 200
    """Optimiser steps."""
    epochs: PositiveFloat | None = None
    """Passes over `tasks.train`. If set, it replaces `train.steps`."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints, each evaluated first. Unset: as often as keeps evaluation to a tenth of the time."""
    group_size: int = Field(default=8, ge=2)
    """Episodes on one task that are compared with each other."""
    groups_per_step: PositiveInt = 2
    """Tasks drawn for each optimiser step."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the adapter, the order of tasks and every episode."""
    temperature: PositiveFloat = 0.8
    """Sampling temperature, used on both sides of the loss."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling. Less than 1 biases the gradient."""
    learning_rate: PositiveFloat = 2e-5
    """AdamW's rate, constant after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from zero."""
    scale_rewards: Literal["group", "batch", "none"] = "none"
    """What divides an advantage: the deviation of the rewards in its group, that in the whole step, or nothing."""
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    """As in TRL. `dapo` weighs each token of a step alike, and `grpo` each episode."""
    epsilon: PositiveFloat = 0.2
    """How far a token's probability ratio may fall before it is clipped. Only stale episodes can reach that."""
    epsilon_high: PositiveFloat | None = None
    """How far it may rise. Unset: `train.epsilon`. For `cispo` it is the highest ratio, and unset is 5."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty, which holds the model near what it was when GRPO began."""
    overlap_grading: bool | None = None
    """Play the next step while this one is graded, which makes data one step stale. Unset: on with `grader.url`."""
    devices: PositiveInt | None = None
    """Processes to start on this machine. Unset: one for each visible GPU, or one."""

    def total_steps(self, tasks: int) -> int:
        """For a run with so many tasks in `tasks.train`."""
        return math.ceil(self.epochs * tasks / self.groups_per_step) if self.epochs else self.steps


class EvalConfig(Section):
    """`[eval]`: the size of an evaluation."""

    limit: NonNegativeInt = 16
    """Use at most this many of `tasks.eval`, spread over the file by a fixed rule. 0 uses all."""
    samples: PositiveInt = 1
    """Tries at each task in `darl eval`. One is greedy; more are sampled at `train.temperature`, for pass@k."""
    baselines: bool = True
    """A run also plays `bm25`, `clues` or `blind` on its held-out tasks, where they fit, to compare the model with."""

    def played(self, tasks: int) -> int:
        """How many of so many tasks `limit` leaves."""
        return min(self.limit or tasks, tasks)


class CurriculumConfig(Section):
    """`[curriculum]`: how each step's tasks are drawn."""

    sampling: Literal["mixed", "uniform"] = "mixed"
    """`mixed` favours tasks whose recent groups had differing rewards. `uniform` makes shuffled passes over all."""
    explore: float = Field(default=0.2, ge=0, le=1)
    """The share of draws that go through all tasks in turn, whatever their record."""
    refills: NonNegativeInt = 0
    """Extra groups that a step may play in place of flat ones."""


class StageConfig(Section):
    """One of `[[stages]]`: an easier environment or task set, and when to move on from it."""

    env: str | None = None
    """The stage's environment. Unset: `env.name`."""
    train: str | None = None
    """The stage's tasks. Unset: `tasks.train`."""
    steps: PositiveInt | None = None
    """Move on after this many steps in the stage."""
    score: float | None = None
    """Move on at the first checkpoint where the mean reward on `tasks.eval`, in this environment, reaches this."""

    _lists = field_validator("train", mode="before")(_joined)

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if self.steps is None and self.score is None:
            raise ValueError("a stage needs `steps` or `score`, or it would never end")
        return self


class SftConfig(Section):
    """`[sft]`: the warm start on demonstrations."""

    examples: NonNegativeInt = 0
    """Demonstrations to learn from before GRPO. 0 means no warm start in `darl train`, and all in `darl sft`."""
    episodes: str | None = None
    """A demonstrations file, a run folder, or anything else that `darl demos import` reads. Unset: scripted."""
    epochs: PositiveInt = 1
    """Passes over the demonstrations."""
    batch_size: PositiveInt = 8
    """Demonstrations in one optimiser step."""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak rate, which falls linearly to zero."""
