"""An evaluation's figures, and what may be said of two. Every comparison on the page is made by `contrast`."""

from dataclasses import dataclass
from statistics import fmean

from deepagents_rl.records import Comparison
from deepagents_rl.report.run import Run
from deepagents_rl.runs.evaluations import Evaluation, baseline_of
from deepagents_rl.runs.scores.comparing import changed_rules, compare_evaluations, why_not_comparable
from deepagents_rl.runs.scores.intervals import mean_interval
from deepagents_rl.runs.scores.stats import Tally, direction


@dataclass(frozen=True)
class Estimate:
    """A mean over tasks, with its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Contrast:
    """Two evaluations, with either their comparison or the reason that they have none."""

    before: Evaluation
    after: Evaluation
    comparison: Comparison | None
    obstacle: str | None
    """A clause that can follow `cannot be compared, as`."""

    @property
    def resolved(self) -> str:
        return direction(self.comparison) if self.comparison else "unclear"

    @property
    def reward(self) -> str:
        return direction(self.comparison.reward) if self.comparison and self.comparison.reward else "unclear"

    @property
    def direction(self) -> str:
        """Tasks resolved decide, and reward does only where they show nothing."""
        return self.reward if self.resolved == "unclear" else self.resolved


@dataclass(frozen=True)
class Score:
    """One evaluation's figures, with each task's samples averaged."""

    evaluation: Evaluation
    faults: int
    resolved: Estimate | None
    reward: Estimate | None
    versus_baseline: Contrast | None

    @property
    def comparison(self) -> Comparison | None:
        return self.versus_baseline.comparison if self.versus_baseline else None

    @property
    def remarks(self) -> list[str]:
        """What a reader must know before setting this score beside the baseline's."""
        remarks = [f"Scored {self.evaluation.coverage}."] if self.evaluation.coverage else []
        if (versus := self.versus_baseline) and self.resolved:
            if versus.obstacle:
                remarks.append(f"It and the baseline cannot be compared, as {versus.obstacle}.")
            elif changes := changed_rules(versus.before.conditions, self.evaluation.conditions):
                remarks.append(f"Changed since the baseline: {', '.join(map(str, changes))}.")
        return remarks


def contrast(before: Evaluation, after: Evaluation) -> Contrast:
    return Contrast(before, after, compare_evaluations(before, after), why_not_comparable(before, after))


def score_evaluations(run: Run) -> list[Score]:
    scores = []
    for evaluation in run.evaluations:
        tally, baseline = Tally(evaluation.rows), baseline_of(evaluation, run.evaluations)
        resolved = _estimate([fmean(samples) for samples in tally.resolved.values()])
        reward = _estimate([fmean(samples) for samples in tally.rewards.values()])
        versus = contrast(baseline, evaluation) if baseline else None
        scores.append(Score(evaluation, tally.faults, resolved, reward, versus))
    return scores


def _estimate(values: list[float]) -> Estimate | None:
    return Estimate(fmean(values), *mean_interval(values)) if values else None
