"""A run or eval folder, read once. Whatever a kill or a run in progress leaves out is simply absent."""

import json
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode
from deepagents_rl.runs.evaluations import find_evaluations
from deepagents_rl.runs.events import Event, Finished, Started, StepDone
from deepagents_rl.runs.layout import FORMAT_VERSION, RunLayout
from deepagents_rl.runs.reading import read_episodes, read_events
from deepagents_rl.runs.rows import EpisodeRow
from deepagents_rl.runs.scores.comparing import Evaluation
from deepagents_rl.runs.stages import Stage, find_stages
from deepagents_rl.textfiles import read_text

E = TypeVar("E")

Status = Literal["complete", "stopped", "failed", "unfinished", "evaluation"]


@dataclass(frozen=True)
class RunFacts:
    """What the folder's small files say."""

    name: str
    model: str | None
    config: dict[str, Any]
    earlier: tuple[tuple[int, dict[str, Any]], ...] = ()
    """The configs that resumes replaced, oldest first, each with the last step that it held for."""

    @classmethod
    def read(cls, folder: Path) -> "RunFacts":
        layout = RunLayout(folder)
        version = _optional(layout.manifest, json.loads).get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise InputError(f"{layout.manifest}: format version {version} is unknown here. Upgrade deepagents-rl.")
        config = _optional(layout.config, tomllib.loads)
        model = _optional(layout.resolved_model, json.loads).get("id") or _look_up(config, "model.id")
        earlier = tuple(
            (int(step), _optional(path, tomllib.loads))
            for path in layout.earlier_configs()
            if (step := path.stem.rpartition("-")[2]).isdecimal()
        )
        return cls(folder.resolve().name, str(model) if model else None, config, earlier)

    def setting(self, key: str) -> object:
        """The value that the run had for a dotted key, or None."""
        return _look_up(self.config, key)

    def stage_tasks(self, index: int, step: int) -> tuple[str, object]:
        """The key and value of the setting that named a stage's tasks at a step."""
        config = next((config for until, config in self.earlier if step <= until), self.config)
        stages = _early_stages(config)
        if index < len(stages) and (own := _look_up(stages[index], "train")):
            return "stages.train", own
        return "tasks.train", _look_up(config, "tasks.train")


@dataclass(frozen=True)
class Run:
    """All that a folder tells of its run, without the episodes' text. The report is made from it."""

    facts: RunFacts
    events: tuple[Event, ...]
    rows: tuple[EpisodeRow, ...]
    evaluations: list[Evaluation]
    skipped: tuple[str, ...]
    """Why each unreadable record was left out."""

    def of_kind(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    @cached_property
    def steps(self) -> list[StepDone]:
        latest = {event.step: event for event in self.of_kind(StepDone)}
        return [latest[step] for step in sorted(latest)]

    @cached_property
    def warm_start(self) -> StepDone | None:
        return next((step for step in self.steps if "sft/demonstrations" in step.metrics), None)

    @cached_property
    def stages(self) -> list[Stage]:
        """Those that have taken a step."""
        return find_stages(self.steps, self.rows, self.facts.stage_tasks)

    @property
    def stage(self) -> Stage | None:
        return self.stages[-1] if self.stages else None

    @property
    def planned_stages(self) -> int:
        return max(len(_early_stages(self.facts.config)) + 1, self.stage.number if self.stage else 1)

    @property
    def scored(self) -> list[Evaluation]:
        """The evaluations in which not every episode was a fault."""
        return [evaluation for evaluation in self.evaluations if evaluation.scored]

    @property
    def ending(self) -> Finished | None:
        """How the last process ended, if it said."""
        marks = [event for event in self.events if isinstance(event, Started | Finished)]
        return marks[-1] if marks and isinstance(marks[-1], Finished) else None

    @property
    def status(self) -> Status:
        training = any(isinstance(event, Started | StepDone) for event in self.events)
        if not (training or any(row.split == "train" for row in self.rows)):
            return "evaluation" if self.rows else "unfinished"
        return self.ending.status if self.ending else "unfinished"


def load_run(folder: Path, on_episode: Callable[[Episode], None] = lambda episode: None) -> Run:
    """`on_episode` sees each episode's text, which is not kept."""
    layout = RunLayout(folder)
    if not any(path.is_file() for path in (layout.manifest, layout.events, layout.episodes)):
        raise InputError(f"{folder}: not a run. Give the --out folder of `darl train` or `darl eval`.")
    facts = RunFacts.read(folder)
    skipped: list[str] = []
    events = tuple(read_events(layout.events, skipped)) if layout.events.exists() else ()
    rows = []
    for position, episode in enumerate(read_episodes(layout.episodes, skipped) if layout.episodes.exists() else ()):
        rows.append(EpisodeRow.of(episode, position))
        on_episode(episode)
    if skipped and not events and not rows:
        raise InputError(skipped[0])
    reasons = tuple(message.removeprefix(f"{folder}/") for message in skipped)
    return Run(facts, events, tuple(rows), find_evaluations(rows, events, layout), reasons)


def _optional(path: Path, parse: Callable[[str], object]) -> dict[str, Any]:
    """These files only add detail, so a missing or half-written one is as good as empty."""
    try:
        content = parse(read_text(path))
    except (InputError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _early_stages(config: dict[str, Any]) -> list[object]:
    return stages if isinstance(stages := config.get("stages"), list) else []


def _look_up(config: object, key: str) -> object:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config
