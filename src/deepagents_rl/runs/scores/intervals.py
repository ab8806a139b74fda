"""95% intervals for a mean over tasks, and the exact paired test. `docs/statistics.md` explains them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline
from scipy.optimize import brentq

from deepagents_rl.records import Difference

ALPHA = 0.05

_GRIDS = (55440, 5040, 840, 120, 12)
"""Each has many small divisors, so that the means of a few samples lie exactly on it."""
_MAX_WORK = 1e8

Floats = NDArray[np.float64]


def mean_difference(differences: Sequence[float], span: float = 1.0) -> Difference:
    """`span` is the largest difference that one task could show. The interval leaves out 0 exactly if p < 0.05."""
    values = np.sort(np.round(np.asarray(differences, dtype=float) / span, 12))
    mean = float(values.mean())
    tail = _sign_flip_tail(values if mean >= 0 else -values)
    return Difference(
        difference=round(mean * span, 12) + 0.0,
        ci_low=_lower_end(values, tail if mean > 0 else 1.0) * span,
        ci_high=0.0 - _lower_end(-values, tail if mean < 0 else 1.0) * span,
        p_value=min(1.0, 2 * tail),
    )


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """For scores from 0 to 1, or as far outside as they were seen. On zeros and ones it is Clopper-Pearson's."""
    scores = np.asarray(values, dtype=float)
    low = _low_quantile(np.append(scores, min(0.0, scores.min())))
    return low, 0.0 - _low_quantile(-np.append(scores, max(1.0, scores.max())))


def _sign_flip_tail(values: Floats) -> float:
    """The share of all the ways to sign the differences whose sum is at least the one seen.

    Sizes are rounded to a grid so that the sums can be counted. Rounding ignores signs, so the test stays exact.
    """
    values = values[values != 0]
    if not values.size:
        return 1.0
    grid = next((grid for grid in _GRIDS if grid * values.size**2 <= _MAX_WORK), _GRIDS[-1])
    weights = np.rint(np.abs(values) / np.abs(values).max() * grid).astype(np.int64)
    weights //= np.gcd.reduce(weights)
    chances = np.zeros(weights[values < 0].sum() + 1)  # of each total of negative weights, up to the one seen
    chances[0] = 1.0
    for weight in weights[weights > 0]:
        chances[weight:] += chances[:-weight]
        chances /= 2
    return float(chances.sum())


def _lower_end(values: Floats, tail: float) -> float:
    """The 2.5% point of the mean under random weights, with one more task that went as badly as a task can.

    `tail` is the test's one-sided p-value for a gain.
    """
    worst = 1.0
    if tail < ALPHA / 2:
        # Small, steady gains convince the test, yet one imagined total loss outweighs them. That loss shrinks
        # until the evidence against 0 is half way, on a log scale, from the threshold to the test's.
        target = np.sqrt(tail * ALPHA / 2)

        def excess(loss: float) -> float:
            return _chance_below(np.append(values, -loss), 0.0) - target

        if excess(1.0) > 0:
            worst = brentq(excess, 0.0, 1.0, xtol=1e-14) if excess(0.0) < 0 else 0.0
    end = _low_quantile(np.append(values, -worst))
    return max(end, float(values.mean()) / 1000) if tail < ALPHA / 2 else min(end, 0.0)


def _low_quantile(values: Floats) -> float:
    if values.min() == values.max():
        return float(values[0])
    return float(brentq(lambda x: _chance_below(values, x) - ALPHA / 2, values.min(), values.max(), xtol=1e-14))


def _chance_below(values: Floats, x: float) -> float:
    """The chance that a mean of `values`, with weights drawn evenly from the simplex, is below `x`.

    That mean's density is the B-spline whose knots are the values (Curry and Schoenberg), so nothing is sampled.
    """
    if x <= values.min():
        return 0.0
    if x >= values.max():
        return 1.0
    degree = values.size - 1
    knots = np.pad(np.sort(values), degree, mode="edge")
    return float(BSpline.construct_fast(knots, np.repeat([0.0, 1.0], degree), degree)(x))
