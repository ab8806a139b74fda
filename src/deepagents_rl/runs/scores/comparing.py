"""Evaluations, and what may be said of two. Every comparison that a user sees comes from a `Contrast`."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import NamedTuple

from deepagents_rl.records import Comparison, Split
from deepagents_rl.runs.conditions import Change, Conditions, Effect, changed_rules, changed_tasks, listed
from deepagents_rl.runs.scores import stats


class Estimate(NamedTuple):
    """A mean over tasks, with its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One model's held-out results, and what they were played under. Files from elsewhere may name no split or step."""

    rows: Sequence[stats.Scored]
    conditions: Conditions = field(default_factory=Conditions)
    split: Split | None = None
    step: int | None = None
    positions: Sequence[int] = ()
    """Where its episodes are in their file, from 0."""
    baseline: "Evaluation | None" = None
    """The run's first evaluation of the same split, unless this is it."""
    replaced: tuple["Evaluation", ...] = ()
    """Earlier ones of the same step, newest first. A resume that changes the rules plays step 0 again."""

    @property
    def label(self) -> str:
        return f"{self.split or 'held-out'} tasks" + ("" if self.step is None else f" at step {self.step}")

    @cached_property
    def tasks(self) -> set[str]:
        return {row.instance_id for row in self.rows}

    @cached_property
    def tally(self) -> stats.Tally:
        return stats.Tally(self.rows)

    @cached_property
    def scored(self) -> set[str]:
        return set(self.tally.rewards)

    @cached_property
    def resolved(self) -> Estimate | None:
        """The share of tasks resolved, with each task's samples averaged. None if every episode was a fault."""
        return _estimate([fmean(samples) for samples in self.tally.resolved.values()])

    @cached_property
    def reward(self) -> Estimate | None:
        return _estimate([fmean(samples) for samples in self.tally.rewards.values()])

    @cached_property
    def versus_baseline(self) -> "Contrast | None":
        return Contrast(self.baseline, self) if self.baseline else None

    @property
    def comparison(self) -> Comparison | None:
        """Against the baseline."""
        return self.versus_baseline.comparison if self.versus_baseline else None

    @cached_property
    def coverage(self) -> str:
        """Such as `on 243 of 300 tasks (57 cannot be graded here)`. It is empty if every task has its score."""
        conditions, played = self.conditions, Counter(row.instance_id for row in self.rows)
        planned = conditions.tasks.keys() | self.tasks
        counts = conditions.left_out | {"lost to faults": len(self.tasks - self.scored)}
        reasons = [f"{count} {reason}" for reason, count in counts.items() if count]
        if unplayed := sum(max(conditions.samples - played[name], 0) for name in conditions.tasks):
            reasons.append(f"unfinished, with {unplayed} of {len(planned) * conditions.samples} episodes still to play")
        asked = len(planned) + sum(conditions.left_out.values())
        return f"on {len(self.scored)} of {asked} tasks ({'; '.join(reasons)})" if reasons else ""


@dataclass(frozen=True)
class Contrast:
    """Two evaluations, with either their `comparison` or the `obstacle` to one."""

    before: Evaluation
    after: Evaluation
    vary: Collection[str] = ()
    """The rules, or tables of them, that differ on purpose."""

    @cached_property
    def changes(self) -> list[Change]:
        return changed_rules(self.before.conditions, self.after.conditions)

    @cached_property
    def edited(self) -> set[str]:
        """The ids under which the two have different tasks."""
        return set(changed_tasks(self.before.conditions, self.after.conditions))

    @property
    def shared(self) -> set[str]:
        """The tasks that both played, in the same form."""
        return (self.before.tasks & self.after.tasks) - self.edited

    @property
    def blocking(self) -> list[Change]:
        """The changes that rule out any comparison."""
        run_id = self.before.conditions.run_id
        effects = (Effect.SCORE, Effect.NOTED) if run_id and run_id == self.after.conditions.run_id else (Effect.SCORE,)
        return [
            change
            for change in self.changes
            if change.effect is Effect.MEANING or (change.effect in effects and not change.is_under(self.vary))
        ]

    @property
    def reward_changes(self) -> list[Change]:
        """The changes that leave only the share resolved to compare."""
        return [change for change in self.changes if change.effect is Effect.REWARD or change.rule == "env.name"]

    @property
    def obstacle(self) -> str | None:
        """A clause that can follow `cannot be compared, as`. None if they can."""
        if self.blocking:
            return f"they were played under different rules: {listed(self.blocking)}"
        if not self.before.tasks & self.after.tasks:
            return "they have no task in common"
        if not self.shared:
            return "the tasks differ in content, though their ids are the same"
        if not self.shared & self.before.scored & self.after.scored:
            return "every task that they share was a fault on one side"
        return None

    @cached_property
    def comparison(self) -> Comparison | None:
        """After minus before, with no `reward` if that differs in meaning. None exactly if there is an `obstacle`."""
        a, b = ([row for row in side.rows if row.instance_id not in self.edited] for side in (self.before, self.after))
        if self.obstacle or not (found := stats.compare(a, b)):
            return None
        return found.replace(reward=None if self.reward_changes else found.reward, notes=tuple(self._notes()))

    @property
    def resolved(self) -> stats.Direction:
        return stats.direction(self.comparison) if self.comparison else "unclear"

    @property
    def reward(self) -> stats.Direction:
        return stats.direction(self.comparison.reward) if self.comparison and self.comparison.reward else "unclear"

    @property
    def direction(self) -> stats.Direction:
        """Tasks resolved decide, and reward does only where they show nothing."""
        return self.reward if self.resolved == "unclear" else self.resolved

    def _notes(self) -> Iterator[str]:
        if self.reward_changes:
            yield f"Rewards are not compared, as they follow different rules: {listed(self.reward_changes)}."
        if others := [change for change in self.changes if change.effect is not Effect.REWARD]:
            yield f"The result includes the effect of {listed(others)}."
        if self.edited:
            yield f"Tasks left out because their content differs: {len(self.edited)}."
        a, b = self.before.coverage, self.after.coverage
        covered = {"Both scores are": a} if a == b else {"The first score is": a, "The second is": b}
        yield from (f"{subject} {share}." for subject, share in covered.items() if share)
        if not all(side.conditions.tasks and all(side.conditions.tasks.values()) for side in (self.before, self.after)):
            yield "One side or both has no full record of its rules and tasks, so these may differ unseen."


def best_contrast(a: Sequence[Evaluation], b: Sequence[Evaluation], vary: Collection[str] = ()) -> Contrast:
    """One from each side: the two that share most tasks; of equals, `test`.

    Of a step that was evaluated more than once, it takes the time whose conditions are nearest to the other side's.
    """

    def fit(pair: tuple[Evaluation, Evaluation]) -> tuple[int, int]:
        first, second = pair
        return len(first.scored & second.scored), len(first.tasks & second.tasks)

    first, second = max(product(reversed(a), reversed(b)), key=fit)
    versions = (Contrast(*pair, vary) for pair in product((first, *first.replaced), (second, *second.replaced)))
    return min(versions, key=lambda contrast: len(contrast.changes) + len(contrast.edited))


def _estimate(values: list[float]) -> Estimate | None:
    from deepagents_rl.runs.scores.intervals import mean_interval  # scipy is slow to import

    return Estimate(fmean(values), *mean_interval(values)) if values else None
