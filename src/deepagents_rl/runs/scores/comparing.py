"""Which scores may be compared. Every comparison that a user sees comes from `compare_evaluations`."""

import json
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from deepagents_rl.records import Comparison
from deepagents_rl.runs.conditions import Conditions, Result, coverage
from deepagents_rl.runs.scores import stats


class Effect(Enum):
    """What a difference in one rule does to a comparison."""

    NOTED = auto()
    """People compare these on purpose, so it is only named. Within one run, though, training would get the credit."""
    REWARD = auto()
    """The rewards mean different things. The shares resolved do not."""
    SCORE = auto()
    """It can move the share resolved too, so nothing is compared unless its effect is what the user asks about."""
    MEANING = auto()
    """`Resolved` itself means different things."""


_EFFECTS = {
    Effect.NOTED: (
        "model",
        "release",
        "env.worked_example",
        "env.force_first_tool",
        "env.search_replace.require_think",
    ),
    Effect.REWARD: ("reward", "env.debugger.weights"),
    Effect.MEANING: ("resolved_by",),
}
"""Any other rule is `SCORE`, so that a new setting is safe until someone decides otherwise."""


class Scores(Protocol):
    """An evaluation's results, and what they were played under."""

    @property
    def rows(self) -> Sequence[Result]: ...
    @property
    def conditions(self) -> Conditions: ...


class Change(NamedTuple):
    """One rule that two evaluations both record, with different values."""

    rule: str
    a: object
    b: object

    @property
    def effect(self) -> Effect:
        return next((effect for effect, names in _EFFECTS.items() if _is_under(self.rule, names)), Effect.SCORE)

    def __str__(self) -> str:
        return f"{self.rule} ({json.dumps(self.a)} -> {json.dumps(self.b)})"


def changed_rules(a: Conditions, b: Conditions) -> list[Change]:
    return [Change(rule, was, b.rules[rule]) for rule, was in a.rules.items() if b.rules.get(rule, was) != was]


def changed_tasks(a: Conditions, b: Conditions) -> list[str]:
    """The ids under which the two have different tasks."""
    return [name for name, content in a.tasks.items() if content and (b.tasks.get(name) or content) != content]


def blocking_rules(a: Conditions, b: Conditions, vary: Collection[str] = ()) -> list[Change]:
    """The differences that rule out any comparison. `vary` names the rules, or tables, that differ on purpose."""
    variable = (Effect.SCORE, Effect.NOTED) if a.run_id and a.run_id == b.run_id else (Effect.SCORE,)
    return [
        change
        for change in changed_rules(a, b)
        if change.effect is Effect.MEANING or (change.effect in variable and not _is_under(change.rule, vary))
    ]


def why_not_comparable(a: Scores, b: Scores, vary: Collection[str] = ()) -> str | None:
    """A clause that can follow `cannot be compared, as`. None if they can."""
    if changes := blocking_rules(a.conditions, b.conditions, vary):
        return f"they were played under different rules: {listed(changes)}"
    shared = {row.instance_id for row in a.rows} & {row.instance_id for row in b.rows}
    if not shared:
        return "they have no task in common"
    if not (same := shared.difference(changed_tasks(a.conditions, b.conditions))):
        return "the tasks differ in content, though their ids are the same"
    if not same.intersection(stats.Tally(a.rows).rewards, stats.Tally(b.rows).rewards):
        return "every task that they share was a fault on one side"
    return None


def compare_evaluations(a: Scores, b: Scores, vary: Collection[str] = ()) -> Comparison | None:
    """B minus A, with no `reward` if that differs in meaning. None exactly if `why_not_comparable` has a reason."""
    edited = changed_tasks(a.conditions, b.conditions)
    comparison = stats.compare(*([row for row in side.rows if row.instance_id not in edited] for side in (a, b)))
    if comparison is None or blocking_rules(a.conditions, b.conditions, vary):
        return None
    changes, notes = changed_rules(a.conditions, b.conditions), []
    if rewards := [change for change in changes if change.effect is Effect.REWARD or change.rule == "env.name"]:
        comparison = comparison.replace(reward=None)
        notes.append(f"Rewards are not compared, as they follow different rules: {listed(rewards)}.")
    if others := [change for change in changes if change.effect is not Effect.REWARD]:
        notes.append(f"The result includes the effect of {listed(others)}.")
    if edited:
        notes.append(f"Tasks left out because their content differs: {len(edited)}.")
    return comparison.replace(notes=(*notes, *_coverage_notes(a, b), *_unchecked_note(a.conditions, b.conditions)))


def _coverage_notes(a: Scores, b: Scores) -> list[str]:
    first, second = (coverage(side.conditions, side.rows) for side in (a, b))
    covered = {"Both scores are": first} if first == second else {"The first score is": first, "The second is": second}
    return [f"{subject} {share}." for subject, share in covered.items() if share]


def _unchecked_note(a: Conditions, b: Conditions) -> list[str]:
    if all(side.tasks and all(side.tasks.values()) for side in (a, b)):
        return []
    return ["One side or both has no full record of its rules and tasks, so these may differ unseen."]


def _is_under(rule: str, names: Collection[str]) -> bool:
    return any(f"{rule}.".startswith(f"{name}.") for name in names)


def listed(changes: Sequence[Change]) -> str:
    return ", ".join(map(str, changes))
