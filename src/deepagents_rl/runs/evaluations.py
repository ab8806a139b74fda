"""Finding the evaluations in a folder, and what they were played under.

A run keeps their conditions in its events, and `darl eval` in its manifest. Release 0.1.0 kept only settings.
"""

import json
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Split
from deepagents_rl.runs.conditions import Conditions, rules_in, sampling_rule
from deepagents_rl.runs.events import Evaluated, Event
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.reading import read_episodes, read_events
from deepagents_rl.runs.rows import EpisodeRow
from deepagents_rl.runs.scores.comparing import Evaluation
from deepagents_rl.textfiles import read_text

_FIRST_REWARDS = {"reward.version": 1}
"""Release 0.1.0 gave partial credit by other rules than its successors, and did not record that."""


def find_evaluations(rows: Iterable[EpisodeRow], events: Iterable[Event], layout: RunLayout | None) -> list[Evaluation]:
    """Oldest first; within a step, `test` comes last. A file of episodes that is no folder's has no `layout`."""
    unrecorded = Conditions()
    if layout:
        unrecorded = manifest_conditions(layout) if layout.eval_manifest.exists() else first_conditions(layout)
    held_out: dict[tuple[Split | None, int | None], list[EpisodeRow]] = defaultdict(list)
    for row in rows:
        if row.split != "train":
            held_out[row.split, row.step].append(row)
    evaluated = [event for event in events if isinstance(event, Evaluated)]
    found: list[Evaluation] = []
    for split, step in sorted(held_out, key=lambda key: (key[1] or 0, key[0] == "test")):
        baseline = next((first for first in found if first.split == split), None)
        times = [(e.episodes, e.conditions or unrecorded) for e in evaluated if (e.split, e.step) == (split, step)]
        left = held_out[split, step]
        if sum(count for count, _ in times) != len(left):  # cut short, or its events are lost
            agreed = times and all(conditions == times[0][1] for _, conditions in times)
            times = [(len(left), times[0][1] if agreed else unrecorded)]
        versions: tuple[Evaluation, ...] = ()
        for count, conditions in times:
            own, left = left[:count], left[count:]
            shown, positions = _as_shown(conditions, own), [row.position for row in own]
            versions = (Evaluation(own, shown, split, step, positions, baseline, versions), *versions)
        found.append(versions[0])
    return found


def _as_shown(conditions: Conditions, rows: Sequence[EpisodeRow]) -> Conditions:
    """Where rules were not recorded, episodes are surer than a config, which a resume may have replaced."""
    if "env.name" in conditions.rules:
        return conditions
    shown = {"env.name": rows[-1].env, "reward.preset": next((row.preset for row in rows if row.preset), None)}
    return conditions.replace(rules=conditions.rules | {rule: value for rule, value in shown.items() if value})


def at_step(evaluations: Sequence[Evaluation], step: int | None = None) -> list[Evaluation]:
    """Those at a step, by default the last."""
    if step is None and evaluations:
        step = evaluations[-1].step
    return [evaluation for evaluation in evaluations if (evaluation.step or 0) == (step or 0)]


def manifest_conditions(layout: RunLayout) -> Conditions:
    """Those of a `darl eval` folder."""
    try:
        manifest = json.loads(read_text(layout.eval_manifest))
        if "conditions" in manifest:
            return Conditions.model_validate(manifest["conditions"])
        rules = rules_in(manifest) | sampling_rule(*manifest["sampling"][:2]) | _FIRST_REWARDS
        return Conditions(model=manifest["subject"], rules=rules)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{layout.eval_manifest} is not an evaluation's manifest. Evaluate again.") from error


def first_conditions(layout: RunLayout) -> Conditions:
    """As much as a run's oldest config tells of the evaluations that have no record of their own."""
    with suppress(InputError, ValueError, KeyError, TypeError, AttributeError):  # any of a run's files may be missing
        settings = tomllib.loads(read_text([*layout.earlier_configs(), layout.config][0]))
        run_id = json.loads(read_text(layout.manifest))["run_id"]
        rules = rules_in(settings) | sampling_rule(0, 1) | _FIRST_REWARDS | {"release": "unrecorded"}
        return Conditions(run_id=run_id, rules=rules)
    return Conditions()


@dataclass(frozen=True)
class EpisodeSource:
    """`PATH` or `PATH@STEP`, where the path is an episode file, an eval folder or a run folder."""

    path: Path
    step: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        name, at, step = text.rpartition("@")
        if at and step.isdecimal() and not Path(text).exists():
            return cls(Path(name).expanduser(), int(step))
        return cls(Path(text).expanduser())

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def file(self) -> Path:
        return RunLayout(self.path).episodes if self.path.is_dir() else self.path

    def episodes(self, split: str | None = None) -> Iterator[tuple[int, Episode]]:
        """Those of the named step, if one is named, with their positions. Episodes that name no split pass for any."""
        for position, episode in enumerate(read_episodes(self.file)):
            if (split is None or episode.split in (split, None)) and self.step in (None, episode.step):
                yield position, episode

    def evaluations(self, split: str | None = None) -> list[Evaluation]:
        """Those at the named step, or else the last. Episodes that name no split pass for any."""
        rows = [EpisodeRow.of(episode, position) for position, episode in enumerate(read_episodes(self.file))]
        layout = RunLayout(self.folder) if self.file == RunLayout(self.folder).episodes else None
        events = read_events(layout.events, skipped=[]) if layout and layout.events.exists() else ()
        every = find_evaluations(rows, events, layout)
        if not every:
            raise InputError(
                f"{self.file}: holds no held-out episodes. Give a run that has evaluated, or `darl eval`'s."
            )
        found = [evaluation for evaluation in every if split is None or evaluation.split in (split, None)]
        if chosen := at_step(found, self.step):
            return chosen
        wanted = f"{split or 'held-out'} tasks" + ("" if self.step is None else f" at step {self.step}")
        held = ", ".join(evaluation.label for evaluation in every)
        raise InputError(f"{self.file}: has no evaluation of {wanted}. It has: {held}.")
