"""What an overlay says of two runs: which is better and how surely, or why they cannot be compared."""

from dataclasses import dataclass
from itertools import product

from deepagents_rl.report.answer import Tone
from deepagents_rl.runs.evaluations import at_step
from deepagents_rl.runs.run import Run
from deepagents_rl.runs.scores.comparing import Contrast, best_contrast
from deepagents_rl.runs.scores.stats import format_p, resolution_limit


@dataclass(frozen=True)
class Ranking:
    """A further run's last evaluation against the first run's."""

    tone: Tone
    headline: str
    note: str
    contrasts: tuple[tuple[str, Contrast], ...] = ()
    """One for each held-out set that the two have in common, with the words that say which it is."""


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
