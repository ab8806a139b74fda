"""The figures behind each chart. The page only draws them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepagents_rl.report.run import Run
from deepagents_rl.report.scores import Estimate, Score, why_incomparable
from deepagents_rl.tracking.events import Evaluated, StepDone


@dataclass(frozen=True)
class Series:
    """One curve of one run. `low` and `high` are its intervals."""

    run: int
    name: str
    x: list[int]
    y: list[float | None]
    low: list[float] | None = None
    high: list[float] | None = None


@dataclass(frozen=True)
class Chart:
    """Curves that share their axes."""

    title: str
    caption: str
    series: list[Series]
    percent: bool = False


class _Line(NamedTuple):
    run: int
    name: str
    scores: list[Score]


_CURVES = (
    ("Training reward", "Mean over each step's scored episodes.", False, {"reward": "reward"}),
    ("Training tasks resolved", "Share of each step's scored episodes.", True, {"rollout/resolved": "resolved"}),
    ("Entropy", "A fall to near zero ends exploration.", False, {"train/entropy": "entropy"}),
    ("Tokens written", "By the model, per episode.", False, {"rollout/output_tokens": "tokens"}),
    ("Turns and calls", "Per episode.", False, {"rollout/turns": "turns", "rollout/n_tool_calls": "calls"}),
    (
        "Flat groups",
        "Groups whose rewards are all equal give no gradient.",
        True,
        {"train/flat_groups": "flat groups", "train/gradient_share": "episodes with a gradient"},
    ),
    (
        "Faults and cut-offs",
        "Episodes with no score, and turns that hit their limit.",
        True,
        {"rollout/faults": "faults", "rollout/cut_off": "cut off"},
    ),
    ("Gradient norm", "Before clipping.", False, {"train/grad_norm": "norm"}),
)

_ACTIVITIES = {
    "prefill": "Reading prompts",
    "decode": "Writing turns",
    "tools": "Running tools",
    "grading": "Waiting for the grader",
    "backward": "Updating weights",
}


def held_out_charts(scores: Sequence[Sequence[Score]]) -> list[Chart]:
    """`scores` has one entry for each run."""
    caption = "Mean over tasks, with 95% intervals."
    lines = [line for run, of_run in enumerate(scores) for line in _lines(run, of_run)]
    charts = [
        Chart("Held-out tasks resolved", caption, _with_intervals(lines, lambda score: score.resolved), True),
        Chart("Held-out reward", caption, _with_intervals(lines, lambda score: score.reward)),
    ]
    return [chart for chart in charts if chart.series]


def training_charts(runs: Sequence[Run]) -> list[Chart]:
    names = sorted({name for run in runs for step in run.steps for name in step.metrics})
    parts = {name: name.removeprefix("reward/") for name in names if name.startswith("reward/")}
    curves = [*_CURVES[:2], ("Parts of the reward", "Mean per episode.", False, parts), *_CURVES[2:]]
    charts = []
    for title, caption, percent, labels in curves:
        series = [
            Series(index, label, [step.step for step in run.steps], [_figure(step, name) for step in run.steps])
            for index, run in enumerate(runs)
            for name, label in labels.items()
            if any(_figure(step, name) is not None for step in run.steps)
        ]
        if series:
            charts.append(Chart(title, caption, series, percent))
    return charts


def time_split(run: Run) -> dict[str, float]:
    """Seconds by activity. What the parts of a step leave unexplained is `Other`."""
    seconds: dict[str, float] = defaultdict(float)
    for step in run.steps:
        parts = finite(step.seconds)
        total = parts.pop("total", 0.0)
        for name, spent in parts.items():
            seconds[_ACTIVITIES.get(name, name)] += spent
        seconds["Warm start" if step is run.warm_start else "Other"] += max(0.0, total - sum(parts.values()))
    seconds["Evaluating"] = sum(event.seconds for event in run.of_kind(Evaluated))
    return {name: spent for name, spent in sorted(seconds.items(), key=lambda item: -item[1]) if spent >= 0.05}


def finite(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Without NaN and infinities, which a browser's JSON parser refuses."""
    return {name: value for name, value in figures.items() if not isinstance(value, float) or math.isfinite(value)}


def _figure(step: StepDone, name: str) -> float | None:
    value = step.reward if name == "reward" else step.metrics.get(name)
    return round(value, 5) if value is not None and math.isfinite(value) else None


def _lines(run: int, scores: Sequence[Score]) -> Iterator[_Line]:
    """A curve joins only scores that can be compared, so a split gets a further one when its rules or tasks change."""
    by_split: dict[str, list[list[Score]]] = defaultdict(list)
    for score in scores:
        if score.resolved:
            lines = by_split[score.evaluation.split or "held-out"]
            if not lines or any(why_incomparable(other.evaluation, score.evaluation) for other in lines[-1]):
                lines.append([])
            lines[-1].append(score)
    for split, lines in by_split.items():
        for line in lines:
            yield _Line(run, split if line is lines[0] else f"{split} from step {line[0].evaluation.step}", line)


def _with_intervals(lines: Sequence[_Line], pick: Callable[[Score], Estimate | None]) -> list[Series]:
    series = []
    for run, name, scores in lines:
        points = [(s.evaluation.step or 0, e.mean, e.low, e.high) for s in scores if (e := pick(s))]
        series.append(Series(run, name, *map(list, zip(*points, strict=True))))
    return series
