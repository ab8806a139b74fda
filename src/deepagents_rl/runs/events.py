"""What a run tells the world, and what listens to it."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from deepagents_rl.records import Comparison, Episode, Record
from deepagents_rl.runs.conditions import Conditions


class _Event(Record):
    step: int
    """Optimiser steps taken so far."""
    at: float = Field(default_factory=time.time)


class Started(_Event):
    """Sent each time a process takes up the run, so again on resume."""

    kind: Literal["started"] = "started"
    run_name: str
    model: str
    total_steps: int
    projects: dict[str, int] = {}
    """How many training tasks each project has, the largest first."""


class StepDone(_Event):
    """Comes with the step's episodes."""

    kind: Literal["step"] = "step"
    loss: float | None
    """None if the step changed no weight."""
    reward: float | None
    """The mean over scored episodes; None if all were faults."""
    metrics: dict[str, float] = {}
    """`rollout/*` (see `summary.py`), `reward/<part>`, `env/<name>` and, where measured, `train/` followed by
    `grad_norm`, `learning_rate`, `entropy`, `flat_groups` and `gradient_share` (both shares), `logprob_gap`,
    `importance_ratio`, `skipped_steps`, `episodes_per_hour` and `peak_memory_gb`. `train/stage` counts from 0.
    `train/rule_changes` rises when a resume changes the rules or the training tasks: only steps that agree in both
    have rewards that mean the same."""
    seconds: dict[str, float] = {}
    """`total`, and its parts `prefill`, `decode`, `tools`, `grading` (time spent waiting) and `backward`."""


class WarmStartProgressed(_Event):
    """Sent after each batch of the warm start, which ends in a `StepDone` for step 1."""

    kind: Literal["warm_start"] = "warm_start"
    batch: int
    batches: int
    loss: float | None
    """The mean negative log-probability of a trained token. None if the batch was skipped."""
    held_out_loss: float | None = None
    """Before that batch, if it was measured then."""


class Evaluated(_Event):
    """Comes with the held-out episodes. The means are over scored episodes, and None if there are none."""

    kind: Literal["eval"] = "eval"
    split: Literal["eval", "test"] = "eval"
    episodes: int
    n_faults: int
    n_resolved: int
    mean_reward_total: float | None
    mean_pass_frac: float | None
    mean_n_tool_calls: float | None
    metrics: dict[str, float] = {}
    conditions: Conditions | None = None
    coverage: str = ""
    """Such as `on 16 of 300 tasks (…)`, if the score covers fewer tasks than the set has."""
    versus_baseline: Comparison | None = None
    not_compared: str | None = None
    """Why a step after 0 has no `versus_baseline`."""
    versus_trivial: dict[str, Comparison] = {}
    """Against each method that learns nothing and fits these tasks, such as `bm25` or `blind`."""
    revision: str | None = None
    """The Hub revision that this checkpoint is about to get."""
    seconds: float = 0.0


class TracesFlushed(_Event):
    """The run has waited for an evaluation's traces to reach Langfuse."""

    kind: Literal["traces_flushed"] = "traces_flushed"
    trace_id: str | None = None
    """The Langfuse trace that sums up the evaluation just before."""


class CheckpointSaved(_Event):
    """An evaluated adapter is whole in the run folder."""

    kind: Literal["checkpoint"] = "checkpoint"
    path: str


class Pushed(_Event):
    """A checkpoint was sent to the Hub, or `error` says why not."""

    kind: Literal["push"] = "push"
    revision: str
    final: bool = False
    mean_reward: float | None = None
    error: str | None = None


class Notice(_Event):
    """Something that the user should know on waking up."""

    kind: Literal["notice"] = "notice"
    message: str


class SmokeTested(_Event):
    """The result of a smoke run's checks."""

    kind: Literal["smoke"] = "smoke"
    report: dict[str, Any]


class Finished(_Event):
    """`stopped` is a run that saved its state and can resume."""

    kind: Literal["finished"] = "finished"
    status: Literal["complete", "stopped", "failed"] = "complete"
    message: str = ""


Event = Annotated[
    Started
    | WarmStartProgressed
    | StepDone
    | Evaluated
    | TracesFlushed
    | CheckpointSaved
    | Pushed
    | Notice
    | SmokeTested
    | Finished,
    Field(discriminator="kind"),
]


class Sink(Protocol):
    """Whatever takes a run's events: the run folder, W&B and Langfuse."""

    def emit(self, event: Event, episodes: Sequence[Episode] = ()) -> None: ...
