"""What an environment is: what the model sees, how its text is read, and what it earns."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, Literal, Protocol

from deepagents_rl.config import Config
from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Message, Record, Script, Task, ToolCall, Verdict
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import load_tasks


class Prompt(Record):
    """How an episode opens."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    """Function schemas in the OpenAI shape, for the chat template."""
    cuttable: tuple[str, ...] = ()
    """Long passages of the messages. The loop cuts them, longest first, until the prompt fits its budget."""
    forced_turn: str | None = None
    """A first turn that is played for the model."""
    stop_texts: tuple[str, ...] = ()
    """Texts that end a turn once written, such as the tag with which a model starts to invent a result."""


class Step(Record):
    """The environment's answer to one turn."""

    observations: tuple[str, ...] = ()
    role: Literal["user", "tool"] = "tool"
    calls: tuple[ToolCall, ...] = ()
    """The calls that were executed."""
    done: bool = False


class Outcome(Record):
    """All that scoring needs from a finished episode. It outlives the workspace, and is saved for resume."""

    patch: str = ""
    needs_tests: bool = False
    """Send `patch` to the grader, and give its verdict to `score`."""
    evidence: dict[str, float] = {}
    metrics: dict[str, float] = {}
    failure: str | None = None
    trainable: bool = True
    """False leaves the episode out of its group's statistics and the loss."""


class Score(Record):
    reward: float
    parts: dict[str, float] = {}
    resolved: bool = False
    metrics: dict[str, float] = {}


class Session(Protocol):
    """One episode's state. A mistake of the model's is an observation; only trouble of ours raises `Fault`."""

    @property
    def prompt(self) -> Prompt: ...

    def step(self, text: str, *, cut_off: bool = False, forced: bool = False) -> Step:
        """Act on one turn. `cut_off` says that it ran into the token limit."""

    def finish(self) -> Outcome:
        """Called once, whether the model stopped or a budget ran out, and perhaps before any turn."""


class Environment(ABC):
    """Shared by all of a run's episodes, which call `open` and `score` from several threads."""

    name: str
    needs_answer = False
    """Whether an episode is built on the task's known fix, so that it cannot be played on a new issue."""
    needs_issue = False
    """Whether the model is shown `problem_statement`, so that a task without one is left out."""

    def __init__(self, config: Config, sandbox: Sandbox) -> None:
        self.config = config
        self.sandbox = sandbox
        self.rows_read: dict[str, int] = {}
        """How many tasks each spec had before any were left out."""

    @abstractmethod
    def open(self, task: Task) -> AbstractContextManager[Session]:
        """Start an episode."""

    @abstractmethod
    def score(self, task: Task, outcome: Outcome, verdict: Verdict | None) -> Score:
        """A pure function. `verdict` is there if the outcome asked for tests, and is never a fault."""

    def bad_format(self) -> Score:
        """What an answer that could not be used earns."""
        penalty = self.config.reward.format_penalty
        return Score(reward=penalty, parts={"format": penalty})

    @property
    def needs_grader(self) -> bool:
        """Whether any outcome can ask for tests."""
        return False

    def load_tasks(self, spec: str, limit: int | None = None) -> list[Task]:
        blank: list[str] = []
        tasks = load_tasks(spec, limit=limit, needs_issue=self.needs_issue, blank=blank)
        self.rows_read[spec] = len(tasks) + len(blank)
        return tasks

    def prepare(self, task: Task) -> None:  # noqa: B027
        """Fetch and build what the task needs, before the model loads. Raises `InputError` if it cannot be played."""

    def admits(self, task: Task, step: int) -> bool:
        """Whether training may draw this task after `step` optimiser steps."""
        return True

    def demonstrate(self, task: Task) -> Script:
        """Turns that solve the task, written from its reference fix."""
        raise InputError(f"The {self.name} environment cannot write demonstrations.")

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Figures to log for a step or an evaluation: by default each metric's mean where it is present."""
        values = defaultdict(list)
        for episode in episodes:
            for name, value in episode.metrics.items():
                values[name].append(value)
        return {name: fmean(found) for name, found in values.items()}

    def learn(self, episodes: Sequence[Episode]) -> None:  # noqa: B027
        """Hear of a training step's scored episodes, for prompts that change as the model improves."""

    def state(self) -> dict[str, Any]:
        """What `learn` has gathered, as JSON for the resume state."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take back what `state` gave."""
