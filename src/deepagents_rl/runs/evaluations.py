"""Finding the held-out evaluations among episodes, and the one that a command line names."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from deepagents_rl.errors import InputError
from deepagents_rl.records import Split
from deepagents_rl.runs.conditions import Conditions, coverage
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.reading import read_episodes, read_events
from deepagents_rl.runs.rows import EpisodeRow
from deepagents_rl.runs.scores.comparing import changed_rules, changed_tasks
from deepagents_rl.runs.stored_conditions import StoredConditions


@dataclass(frozen=True)
class Evaluation:
    """The held-out episodes of one model. Files from elsewhere may name no split or step."""

    split: Split | None
    step: int | None
    rows: tuple[EpisodeRow, ...]
    conditions: Conditions = field(default_factory=Conditions)
    replaced: tuple["Evaluation", ...] = ()
    """Earlier ones of the same step, newest first. A resume that changes the rules plays step 0 again."""

    @property
    def coverage(self) -> str:
        """Such as `on 243 of 300 tasks (57 cannot be graded here)`; empty if every task has its score."""
        return coverage(self.conditions, self.rows)

    @property
    def env(self) -> str:
        return self.rows[-1].env

    @property
    def tasks(self) -> set[str]:
        return {row.instance_id for row in self.rows}

    @property
    def scored(self) -> set[str]:
        return {row.instance_id for row in self.rows if row.reward is not None}

    @property
    def label(self) -> str:
        return f"{self.split or 'held-out'} tasks" + ("" if self.step is None else f" at step {self.step}")


def find_evaluations(rows: Iterable[EpisodeRow], stored: StoredConditions | None = None) -> list[Evaluation]:
    """Oldest first; within a step, `test` comes last."""
    found: dict[tuple[Split | None, int | None], list[EpisodeRow]] = defaultdict(list)
    for row in rows:
        if row.split != "train":
            found[row.split, row.step].append(row)
    evaluations = []
    for (split, step), held_out in found.items():
        versions: tuple[Evaluation, ...] = ()
        for count, conditions in stored.of(split, step, len(held_out)) if stored else [(len(held_out), Conditions())]:
            own, held_out = held_out[:count], held_out[count:]
            if "env.name" not in conditions.rules:
                conditions = conditions.replace(rules=conditions.rules | _evident_rules(own))
            versions = (Evaluation(split, step, tuple(own), conditions, versions), *versions)
        evaluations.append(versions[0])
    return sorted(evaluations, key=lambda evaluation: (evaluation.step or 0, evaluation.split == "test"))


def _evident_rules(rows: Sequence[EpisodeRow]) -> dict[str, str]:
    """What episodes show of their rules. That is surer than a config, which a resume may have replaced."""
    shown = {"env.name": rows[-1].env, "reward.preset": next((row.preset for row in rows if row.preset), None)}
    return {rule: value for rule, value in shown.items() if value}


def baseline_of(evaluation: Evaluation, evaluations: Sequence[Evaluation]) -> Evaluation | None:
    """The earliest other evaluation of the same split."""
    first = next(other for other in evaluations if other.split == evaluation.split)
    return None if first is evaluation else first


def at_step(evaluations: Sequence[Evaluation], step: int | None = None) -> list[Evaluation]:
    """Those at a step, by default the last."""
    if step is None and evaluations:
        step = evaluations[-1].step
    return [evaluation for evaluation in evaluations if (evaluation.step or 0) == (step or 0)]


def best_pair(a: Sequence[Evaluation], b: Sequence[Evaluation]) -> tuple[Evaluation, Evaluation]:
    """One from each side: the two that share most tasks; of equals, `test`.

    Of a step that was evaluated more than once, it takes the time whose conditions are nearest to the other side's.
    """

    def fit(pair: tuple[Evaluation, Evaluation]) -> tuple[int, int]:
        first, second = pair
        return len(first.scored & second.scored), len(first.tasks & second.tasks)

    def distance(pair: tuple[Evaluation, Evaluation]) -> int:
        first, second = (evaluation.conditions for evaluation in pair)
        return len(changed_rules(first, second)) + len(changed_tasks(first, second))

    first, second = max(product(reversed(a), reversed(b)), key=fit)
    return min(product((first, *first.replaced), (second, *second.replaced)), key=distance)


@dataclass(frozen=True)
class Source:
    """`PATH` or `PATH@STEP`, where the path is an episode file, an eval folder or a run folder."""

    path: Path
    step: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Source":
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

    def rows(self) -> list[EpisodeRow]:
        return [EpisodeRow.of(episode, position) for position, episode in enumerate(read_episodes(self.file))]

    def evaluations(self, split: str | None = None) -> list[Evaluation]:
        """Those at the named step, or else the last. Episodes that name no split pass for any."""
        every = find_evaluations(self.rows(), self._stored_conditions())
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

    def _stored_conditions(self) -> StoredConditions | None:
        layout = RunLayout(self.folder)
        if self.file != layout.episodes:
            return None
        return StoredConditions(layout, read_events(layout.events, skipped=[]) if layout.events.exists() else ())
