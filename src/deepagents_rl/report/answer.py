"""The first thing that a report says: better than the baseline, or than another run, by how much, and how sure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Literal

from deepagents_rl.records import Comparison
from deepagents_rl.runs.conditions import listed
from deepagents_rl.runs.evaluations import at_step
from deepagents_rl.runs.events import Evaluated
from deepagents_rl.runs.run import Run
from deepagents_rl.runs.scores.comparing import Contrast, Evaluation, best_contrast
from deepagents_rl.runs.scores.stats import direction, format_p, pass_at_k, resolution_limit

Tone = Literal["better", "worse", "mixed", "unclear", "none"]


@dataclass(frozen=True)
class Answer:
    """What one run's held-out results come to."""

    tone: Tone
    headline: str
    notes: tuple[str, ...]
    evaluation: Evaluation | None = None
    """The evaluation that the headline rests on."""
    others: tuple[tuple[str, Contrast], ...] = ()
    """The further comparisons that bear on the headline, each with the words that say which it is."""
    trivial: tuple[tuple[str, Comparison], ...] = ()
    """The methods that learn nothing, each with the headline's model against it."""

    @property
    def caveats(self) -> Sequence[str]:
        """What the headline's figure leaves out, or includes beside the model's own change."""
        if not self.evaluation:
            return ()
        return self.evaluation.comparison.notes if self.evaluation.comparison else remarks(self.evaluation)


@dataclass(frozen=True)
class Ranking:
    """A further run's last evaluation against the first run's."""

    tone: Tone
    headline: str
    note: str
    contrasts: tuple[tuple[str, Contrast], ...] = ()
    """One for each held-out set that the two have in common, with the words that say which it is."""


def remarks(evaluation: Evaluation) -> list[str]:
    """What a reader must know before setting this score beside the baseline's."""
    found = [f"Scored {evaluation.coverage}."] if evaluation.coverage else []
    if (versus := evaluation.versus_baseline) and evaluation.scored:
        if versus.obstacle:
            found.append(f"It and the baseline cannot be compared, as {versus.obstacle}.")
        elif versus.changes:
            found.append(f"Changed since the baseline: {listed(versus.changes)}.")
    return found


def find_answer(run: Run) -> Answer:
    """From the last comparison on `test` if there is one, else on `eval`. It never picks the best checkpoint."""
    if not (scored := run.scored):
        if run.evaluations:
            return Answer("none", "No held-out result yet", ("Every held-out episode ended in a fault.",))
        return Answer("none", "No held-out result yet", ("The run has not finished an evaluation.",))
    chosen = max(reversed(scored), key=lambda e: (bool(e.comparison), bool(e.baseline), e.split == "test"))
    main, comparison, notes = chosen.versus_baseline, chosen.comparison, []
    if (last := run.evaluations[-1].step or 0) > (chosen.step or 0):
        notes.append(f"The run has gone on since, and evaluated step {last}.")
    if faults := chosen.tally.faults + (comparison.faults_a if comparison else 0):
        notes.append(f"Faults are left out, not scored as failures: {faults} episode{'s' * (faults != 1)}.")
    if not (main and comparison):
        return _alone(chosen, notes)

    if run.warm_start:
        notes.append(f"This includes the warm start, which is step {run.warm_start.step}.")
    if main.resolved == "unclear":
        notes.append(resolution_limit(comparison.n))
    others = tuple(_others(run, main))
    tone, headline = _headline(main, comparison, others)
    trivial = _trivial(run, chosen)
    if tone == "better" and (unbeaten := {direction(against) for _, against in trivial} - {"better"}):
        beside = "worse than" if "worse" in unbeaten else "not clearly better than"
        tone, headline = "mixed", f"{headline}, but {beside} a method that learns nothing"
    return Answer(tone, headline, (_basis(run, main, comparison.n), *notes), chosen, others, trivial)


def _trivial(run: Run, evaluation: Evaluation) -> tuple[tuple[str, Comparison], ...]:
    for event in reversed(run.of_kind(Evaluated)):
        if (event.split, event.step) == (evaluation.split, evaluation.step):
            return tuple(event.versus_trivial.items())
    return ()


def _others(run: Run, main: Contrast) -> Iterator[tuple[str, Contrast]]:
    """On each split: from the baseline and the warm start to the headline's step, and from all three to the last.

    The steps are fixed before any score is seen, since some pair of many checkpoints would differ by chance alone.
    """
    warm = run.warm_start.step if run.warm_start else None
    for split in dict.fromkeys(evaluation.split for evaluation in run.scored):
        own = {e.step or 0: e for e in run.scored if e.split == split}
        ends = {main.after.step or 0, max(own)}
        for start, end in combinations([step for step in own if step in (min(own), warm, *ends)], 2):
            if end in ends and (split, start, end) != (main.after.split, main.before.step or 0, main.after.step):
                since = "the warm start" if start == warm else f"step {start}"
                yield f"on the {split or 'held-out'} tasks from {since} to step {end}", Contrast(own[start], own[end])


def _headline(main: Contrast, comparison: Comparison, others: Sequence[tuple[str, Contrast]]) -> tuple[Tone, str]:
    points = f"{comparison.difference * 100:+.1f} points of"
    if main.resolved == "worse":
        return "worse", f"Worse than the baseline: {points} tasks resolved"
    if losses := [(where, other) for where, other in others if other.direction == "worse"]:
        where, loss = max(losses, key=lambda pair: pair[1].resolved == "worse")
        what = "a clear loss" if loss.resolved == "worse" else "clearly lower reward"
        tasks = f"{main.after.split} tasks resolved"
        if main.resolved == "better":
            return "mixed", f"Mixed result: {points} {tasks}, but {what} {where}"
        return "mixed", f"No clear change in {tasks}, and {what} {where}"
    if main.resolved == "better":
        return "better", f"Better than the baseline: {points} tasks resolved"
    return "unclear", {
        "better": "Higher reward than the baseline, but no clear change in tasks resolved",
        "worse": "Lower reward than the baseline, and no clear change in tasks resolved",
        "unclear": "No clear difference from the baseline",
    }[main.reward]


def _basis(run: Run, main: Contrast, n: int) -> str:
    basis = f"Step {main.after.step} against step {main.before.step or 0}, paired on {n} held-out task{'s' * (n != 1)}"
    if main.after.split == "test":
        return f"{basis} of the test split (tasks.test), which steered nothing."
    basis += " of the eval split (tasks.eval). That split may steer a run, so a firm claim needs tasks.test"
    if any(evaluation.split == "test" for evaluation in run.evaluations):
        return f"{basis}, on which the trained model has no score yet that compares with the baseline's."
    return f"{basis}, which this run does not have."


def _alone(evaluation: Evaluation, notes: list[str]) -> Answer:
    basis = f"One evaluation, of the {evaluation.label}, with no baseline to compare it with yet."
    if evaluation.baseline:
        basis = f"These are the {evaluation.label}."
    samples = min(map(len, evaluation.tally.resolved.values()))
    if samples > 1:
        notes.append(f"pass@{samples} is {pass_at_k(evaluation.rows, samples):.1%}.")
    headline = f"Resolved {pass_at_k(evaluation.rows, 1):.1%} of {len(evaluation.scored)} held-out tasks"
    return Answer("none", headline, (basis, *notes), evaluation)


def rank(first_name: str, first: Run, name: str, run: Run) -> Ranking:
    apart = f"{name} and {first_name} cannot be compared"
    a, b = at_step(first.scored), at_step(run.scored)
    if not (a and b):
        return Ranking("none", apart, f"{name if a else first_name} has no held-out score yet.")
    pairs = [Contrast(*pair) for pair in product(a, b) if pair[0].tasks & pair[1].tasks]
    main = max(reversed(pairs), key=lambda pair: pair.comparison.n if pair.comparison else 0, default=None)
    if not (main and (c := main.comparison)):
        return Ranking("none", apart, f"That is because {(main or best_contrast(a, b)).obstacle}.")

    contrasts = tuple((f"From {first_name}'s {p.before.label} to {name}'s {p.after.label}", p) for p in pairs)
    tasks = f"{c.n} {main.after.split or main.before.split or 'held-out'} task{'s' * (c.n != 1)}"
    note = f"Of {tasks}, {name} resolves {c.resolved_b:.1%} and {first_name} {c.resolved_a:.1%}"
    if {"better", "worse"} <= {pair.direction for pair in pairs}:
        headline = f"Mixed result: each of {name} and {first_name} is clearly ahead on one held-out set"
        return Ranking("mixed", headline, f"{note} ({format_p(c.p_value)}).", contrasts)
    winner, loser = (name, first_name) if main.direction == "better" else (first_name, name)
    if main.resolved != "unclear":
        low, high = sorted(abs(end) * 100 for end in (c.ci_low, c.ci_high))
        headline = f"{winner} is better than {loser}, by {abs(c.difference) * 100:.1f} points of tasks resolved"
        note += f". The 95% interval of the lead is {low:.1f} to {high:.1f} points ({format_p(c.p_value)})."
        return Ranking("better", headline, note, contrasts)
    headline = f"No clear difference between {name} and {first_name} on {tasks}"
    if main.reward != "unclear":
        headline = f"{winner} earns more reward than {loser}, but neither clearly resolves more tasks"
    return Ranking("unclear", headline, f"{note} ({format_p(c.p_value)}). {resolution_limit(c.n)}", contrasts)
