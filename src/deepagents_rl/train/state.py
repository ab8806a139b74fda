"""All that a run knows besides its weights, as saved in `state.json`."""

from typing import Any, Literal, Self

from deepagents_rl.agent.loop import Attempt
from deepagents_rl.config import Config
from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Record
from deepagents_rl.runs.conditions import Conditions
from deepagents_rl.runs.layout import Progress
from deepagents_rl.train.curriculum import Curriculum


class TaskResult(Record):
    """What a comparison needs of a held-out episode."""

    instance_id: str
    reward: float | None
    resolved: bool

    @classmethod
    def of(cls, episode: Episode) -> Self:
        return cls(instance_id=episode.instance_id, reward=episode.reward, resolved=episode.resolved)


class Rollout(Record):
    """Whole groups, played and not yet trained on."""

    stage: int
    played_after: int
    """The number of steps that the weights had taken."""
    attempts: tuple[Attempt, ...]


class Streaks(Record):
    """Steps in a row that went wrong in each way."""

    flat: int = 0
    faulty: int = 0
    non_finite: int = 0


class WarmStartState(Record):
    """A warm start that is under way."""

    source: str
    """A digest of what chose its demonstrations."""
    batches: int = 0
    """How many are done."""
    loss_sum: float = 0.0
    skipped: int = 0
    """Batches whose gradient was not finite."""
    first_held_out_loss: float | None = None
    seconds: float = 0.0


class RunState(Record):
    """Where a run stands after a step. The trainer replaces it whole, and saves it beside the weights."""

    format_version: Literal[2] = 2
    identity: dict[str, Any]
    """The settings that a resumed run must share."""
    starting_adapter: str = ""
    """A digest, if the run began from an adapter."""
    training: Conditions | None = None
    """The present rules, with a digest for each stage's set of tasks."""
    rule_changes: int = 0
    """How many resumes have changed those."""
    step: int = 0
    warm_start: WarmStartState | None = None
    stage: int = 0
    stage_began: int = 0
    curriculum: Curriculum = Curriculum()
    env_states: dict[str, dict[str, Any]] = {}
    pending: Rollout | None = None
    flat_groups: int = 0
    """In the last step. With overlapped grading, the next rollout plays that many more."""
    streaks: Streaks = Streaks()
    skipped_steps: int = 0

    baseline: dict[str, tuple[TaskResult, ...]] = {}
    """Step 0's held-out results, by split."""
    conditions: dict[str, Conditions] = {}
    """What they were played under."""
    trivial: dict[str, dict[str, tuple[TaskResult, ...]]] = {}
    """For each split, the results of the methods that learn nothing."""
    scores: dict[int, float] = {}
    """Each checkpoint's mean held-out reward."""
    score_breaks: tuple[int, ...] = ()
    """The steps after which the rules or the tasks changed, so that later scores do not compare with earlier ones."""
    checkpointed: int | None = None
    final: bool = False

    step_seconds: tuple[float, ...] = ()
    """The last few."""
    training_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    last_seconds: dict[str, float] = {}
    """How long the last `eval`, `test` and `push` took."""
    log_sizes: dict[str, int] = {}
    """The run folder's logs at this step, so that a resumed run can drop what came after."""

    @property
    def progress(self) -> Progress:
        return Progress(self.step, self.warm_start.batches if self.warm_start else 0)


def identity_of(config: Config) -> dict[str, Any]:
    return {
        "run.name": config.run.name,
        "model.id": config.model.id,
        "model.quantize": config.model.quantize,
        "model.lora_rank": config.model.lora_rank,
        "env.name": config.env.name,
        "train.seed": config.train.seed,
        "stages": [stage.env for stage in config.stages],
    }


def check_same_run(state: RunState, config: Config) -> None:
    now = identity_of(config)
    changed = [f"{key} was {was!r} and is {now[key]!r}" for key, was in state.identity.items() if now[key] != was]
    if changed:
        raise InputError(
            f"This is not the run that was saved: {'; '.join(changed)}. Set it back, or start a new run with another "
            "run.name and --out."
        )
