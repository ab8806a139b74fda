"""The first thing that a report says: better than the baseline or not, by how much, and how sure."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from deepagents_rl.records import Comparison
from deepagents_rl.report.evaluations import Evaluation, at_step, baseline_of, best_pair
from deepagents_rl.report.intervals import mean_interval
from deepagents_rl.report.run import Run
from deepagents_rl.report.stats import Tally, compare, direction, pass_at_k, resolution_limit


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """One evaluation's figures, with each task's samples averaged."""

    evaluation: Evaluation
    faults: int
    resolved: Estimate | None
    reward: Estimate | None
    baseline: Evaluation | None
    comparison: Comparison | None


@dataclass(frozen=True)
class Answer:
    tone: Literal["better", "worse", "unclear", "none"]
    headline: str
    notes: tuple[str, ...]
    score: Score | None = None


def score_evaluations(run: Run) -> list[Score]:
    scores = []
    for evaluation in run.evaluations:
        tally, baseline = Tally(evaluation.rows), baseline_of(evaluation, run.evaluations)
        resolved = _estimate([fmean(samples) for samples in tally.resolved.values()])
        reward = _estimate([fmean(samples) for samples in tally.rewards.values()])
        comparison = compare(baseline.rows, evaluation.rows) if baseline else None
        scores.append(Score(evaluation, tally.faults, resolved, reward, baseline, comparison))
    return scores


def find_answer(run: Run, scores: list[Score]) -> Answer:
    """From the last comparison on `test` if there is one, else on `eval`. It never picks the best checkpoint."""
    scored = [score for score in scores if score.resolved]
    if not scored:
        why = "Every held-out episode ended in a fault." if scores else "The run has not finished an evaluation."
        return Answer("none", "No held-out result yet", (why,))
    score = max(reversed(scored), key=lambda score: (bool(score.comparison), score.evaluation.split == "test"))
    notes = []
    if (scores[-1].evaluation.step or 0) > (score.evaluation.step or 0):
        notes.append(f"The run has gone on since, and evaluated step {scores[-1].evaluation.step}.")
    if faults := score.faults + (score.comparison.faults_a if score.comparison else 0):
        notes.append(f"Faults are left out, not scored as failures: {faults} episode{'s' * (faults != 1)}.")
    if run.warm_start and score.comparison:
        notes.append(_after_warm_start(run, run.warm_start.step))
    if score.comparison and score.baseline:
        return _versus(
            score, score.comparison, score.baseline, notes, any(s.evaluation.split == "test" for s in scores)
        )
    return _alone(score, notes)


def _versus(score: Score, comparison: Comparison, baseline: Evaluation, notes: list[str], has_test: bool) -> Answer:
    resolved, reward = direction(comparison), direction(comparison.reward)
    points = f"{comparison.difference * 100:+.1f} points of tasks resolved"
    headline = {
        "better": f"Better than the baseline: {points}",
        "worse": f"Worse than the baseline: {points}",
        "unclear": {
            "better": "Higher reward than the baseline, but no clear change in tasks resolved",
            "worse": "Lower reward than the baseline, and no clear change in tasks resolved",
            "unclear": "No clear difference from the baseline",
        }[reward],
    }[resolved]
    basis = (
        f"Step {score.evaluation.step} against step {baseline.step or 0}, "
        f"paired on {comparison.n} held-out task{'s' * (comparison.n != 1)}"
    )
    if score.evaluation.split == "test":
        basis += " of the test split (tasks.test), which steered nothing."
    else:
        basis += " of the eval split (tasks.eval). That split may steer a run, so a firm claim needs tasks.test"
        basis += ", on which the trained model has no score yet." if has_test else ", which this run does not have."
    if resolved == "unclear":
        notes.append(resolution_limit(comparison.n))
    return Answer(resolved, headline, (basis, *notes), score)


def _after_warm_start(run: Run, step: int) -> str:
    """The baseline is the base model, so the headline alone would credit GRPO with what demonstrations taught."""
    note = f"This includes the warm start, which is step {step}."
    warm, last = at_step(run.evaluations, step), at_step(run.evaluations)
    if not warm or warm == last:
        return note
    before, after = best_pair(warm, last)
    if not (c := compare(before.rows, after.rows)):
        return note
    return (
        f"{note} From there, GRPO changed the share of {c.n} {after.split} tasks resolved by "
        f"{c.difference * 100:+.1f} points (95% interval {c.ci_low * 100:+.1f} to {c.ci_high * 100:+.1f})."
    )


def _alone(score: Score, notes: list[str]) -> Answer:
    evaluation = score.evaluation
    samples = min(map(len, Tally(evaluation.rows).resolved.values()))
    if samples > 1:
        notes.append(f"pass@{samples} is {pass_at_k(evaluation.rows, samples):.1%}.")
    return Answer(
        "none",
        f"Resolved {pass_at_k(evaluation.rows, 1):.1%} of {len(evaluation.scored)} held-out tasks",
        (f"One evaluation, of the {evaluation.label}, with no baseline to compare it with yet.", *notes),
        score,
    )


def _estimate(values: list[float]) -> Estimate | None:
    return Estimate(fmean(values), *mean_interval(values)) if values else None
