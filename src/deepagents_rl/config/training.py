"""Settings for the run, the model and the optimiser."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from deepagents_rl.config.section import Section


class RunConfig(Section):
    name: str = Field("default", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=64)
    """Names the run's folder and its state on the Hub. On Kaggle, the same name resumes."""
    mode: Literal["full", "smoke"] = "full"
    """`smoke` checks the machinery in a few minutes and writes `smoke_report.json`."""
    time_limit_s: PositiveFloat | None = None
    """Wall-clock seconds that this process has. The run stops early enough for a last checkpoint."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """How much the terminal and `run.log` show."""


class ModelConfig(Section):
    id: str | None = None
    """A Hub model, a local folder or an adapter. Unset, the first default model that loads is taken."""
    quantize: Literal["auto", "nf4", "none"] = "auto"
    """`auto` is NF4 on a GPU and none on a CPU, where NF4 is slower."""


class TasksConfig(Section):
    train: str = "hf:SWE-bench/SWE-bench_Lite:dev"
    """Tasks to train on: `PATH`, `PATH:split` or `hf:owner/name:split`."""
    eval: str = "hf:SWE-bench/SWE-bench_Lite:test"
    """Held-out tasks, run before each checkpoint."""
    test: str | None = None
    """A larger held-out set, run on the base and final models only."""


class TrainConfig(Section):
    steps: PositiveInt = 200
    """Optimiser steps."""
    save_every: PositiveInt = 25
    """Steps between checkpoints. Each is evaluated first."""
    group_size: int = Field(8, ge=2)
    """Episodes on one task that are compared with each other."""
    seed: NonNegativeInt = 0
    """Seeds the adapter, the order of tasks and every episode."""
    temperature: PositiveFloat = 0.8
    """Sampling temperature, used on both sides of the loss."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling. Less than 1 biases the gradient."""


class EvalConfig(Section):
    limit: PositiveInt | None = 16
    """Use at most this many of `tasks.eval`."""
