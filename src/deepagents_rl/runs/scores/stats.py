"""Comparing two sets of episodes, task by task. A fault is counted apart, and never as a failure.

scipy takes a while to import, so only the functions that need it do.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import comb
from statistics import fmean
from typing import Literal, Protocol

from deepagents_rl.records import Comparison, Difference, RewardComparison

Direction = Literal["better", "worse", "unclear"]

POWER = 0.8
CHURN = 0.05
"""The share of tasks that `detectable_gain` expects the better model to lose by chance."""


class Scored(Protocol):
    """The part of an `Episode` that the statistics read."""

    @property
    def instance_id(self) -> str: ...
    @property
    def reward(self) -> float | None: ...
    @property
    def resolved(self) -> bool: ...


class Tally:
    """Each task's scored samples, and the number of faults."""

    def __init__(self, episodes: Iterable[Scored]) -> None:
        self.rewards: dict[str, list[float]] = defaultdict(list)
        self.resolved: dict[str, list[bool]] = defaultdict(list)
        self.faults = 0
        for episode in episodes:
            if episode.reward is None:
                self.faults += 1
            else:
                self.rewards[episode.instance_id].append(episode.reward)
                self.resolved[episode.instance_id].append(episode.resolved)


def compare(a: Iterable[Scored], b: Iterable[Scored]) -> Comparison | None:
    """B minus A over the tasks that both scored, with each task's samples averaged. None if there is no such task.

    This is only the arithmetic. `comparing.Contrast` first checks that the two measure the same thing.
    """
    from deepagents_rl.runs.scores.intervals import mean_difference

    first, second = Tally(a), Tally(b)
    tasks = sorted(first.rewards.keys() & second.rewards.keys())
    if not tasks:
        return None
    resolved_a, resolved_b = ([fmean(side.resolved[task]) for task in tasks] for side in (first, second))
    reward_a, reward_b = ([fmean(side.rewards[task]) for task in tasks] for side in (first, second))
    span = max(1.0, *reward_a, *reward_b) - min(0.0, *reward_a, *reward_b)
    resolved = mean_difference([y - x for x, y in zip(resolved_a, resolved_b, strict=True)])
    reward = mean_difference([y - x for x, y in zip(reward_a, reward_b, strict=True)], span)
    return Comparison(
        n=len(tasks),
        resolved_a=fmean(resolved_a),
        resolved_b=fmean(resolved_b),
        **resolved.model_dump(),
        reward=RewardComparison(
            n=len(tasks), reward_a=fmean(reward_a), reward_b=fmean(reward_b), **reward.model_dump()
        ),
        faults_a=first.faults,
        faults_b=second.faults,
    )


def pass_at_k(episodes: Iterable[Scored], k: int) -> float | None:
    """The unbiased chance that one of `k` tries resolves a task, over the tasks that have `k` scored samples."""
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    tries = [samples for samples in Tally(episodes).resolved.values() if len(samples) >= k]
    return fmean(1 - comb(t.count(False), k) / comb(len(t), k) for t in tries) if tries else None


def detectable_gain(n_tasks: int) -> float:
    """The smallest gain in the share resolved that `compare` finds four times in five, at one sample a task.

    It is 1.0 for fewer than six tasks, which can show no gain at all.
    """
    from scipy.optimize import brentq

    if power(n_tasks, 1.0) < POWER:
        return 1.0
    return float(brentq(lambda gain: power(n_tasks, gain) - POWER, 0.0, 1.0, xtol=1e-5))


def power(n_tasks: int, gain: float) -> float:
    """The chance that `compare` finds a true gain in the share resolved."""
    import numpy as np
    from scipy.stats import binom

    from deepagents_rl.runs.scores.intervals import ALPHA

    lost = min(CHURN, (1 - gain) / 2)
    changed = min(1.0, gain + 2 * lost)
    counts = np.arange(n_tasks + 1)
    most_losses = binom.ppf(ALPHA / 2, counts, 0.5) - 1
    return float(binom.pmf(counts, n_tasks, changed) @ binom.cdf(most_losses, counts, lost / changed))


def resolution_limit(n_tasks: int) -> str:
    """A sentence on what a held-out set of this size can show."""
    if (gain := detectable_gain(n_tasks)) >= 1:
        return "Fewer than 6 tasks cannot show any gain."
    return f"With {n_tasks} tasks, a gain under {gain * 100:.0f} points is easily missed."


def direction(difference: Difference) -> Direction:
    return "better" if difference.ci_low > 0 else "worse" if difference.ci_high < 0 else "unclear"


def format_p(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def describe(comparison: Comparison, separator: str = " ") -> str:
    """The result in sentences, its notes included."""
    c = comparison
    words = {"better": "better", "worse": "worse", "unclear": "no clear change"}
    sentences = [
        f"Resolved {c.resolved_a:.1%} -> {c.resolved_b:.1%} of {c.n} task{'s' * (c.n != 1)}: {words[direction(c)]} "
        f"({c.difference * 100:+.1f} points, 95% interval {c.ci_low * 100:+.1f} to {c.ci_high * 100:+.1f}, "
        f"{format_p(c.p_value)})."
    ]
    if r := c.reward:
        sentences.append(
            f"Reward {r.reward_a:.3f} -> {r.reward_b:.3f}: {words[direction(r)]} "
            f"({r.difference:+.3f}, 95% interval {r.ci_low:+.3f} to {r.ci_high:+.3f}, {format_p(r.p_value)})."
        )
    if c.faults_a or c.faults_b:
        sentences.append(f"Faults left out: {c.faults_a} before, {c.faults_b} after.")
    return separator.join([*sentences, *c.notes])
