"""The tables and curves of docs/results.md, from the outcomes that `learning.py` kept. It loads no model."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import accumulate, combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from deepagents_rl.records import Comparison, Difference
from deepagents_rl.runs.scores.stats import compare

HERE = Path(__file__).parent
ARMS = ("grpo", "shuffled")


class Outcome(NamedTuple):
    instance_id: str
    function: str
    kind: str
    split: str
    step: int
    group: int
    reward: float | None
    resolved: bool


class Outcomes:
    def __init__(self, folder: Path) -> None:
        self.runs = {
            file.stem: [Outcome(*map(json.loads(line).get, Outcome._fields)) for line in file.read_text().splitlines()]
            for file in sorted(folder.glob("*.jsonl"))
        }

    def named(self, *beginnings: str) -> list[str]:
        """The training runs whose names begin so."""
        return [name for start in beginnings for name in self.runs if name.startswith(start) and "base" not in name]

    def of(self, name: str, split: str) -> dict[Any, list[Outcome]]:
        """By step."""
        return grouped((outcome for outcome in self.runs[name] if outcome.split == split), lambda o: o.step)


def grouped(outcomes: Iterable[Outcome], key: Callable[[Outcome], Hashable]) -> dict[Any, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome)].append(outcome)
    return dict(groups)


def by_task(a: list[Outcome], b: list[Outcome]) -> Comparison:
    comparison = compare(a, b)
    assert comparison
    return comparison


def by_function(a: list[Outcome], b: list[Outcome]) -> Comparison:
    """Bugs in one function are not independent. Here they count as samples of one task."""
    return by_task(*([outcome._replace(instance_id=outcome.function) for outcome in side] for side in (a, b)))


def interval(change: Difference, scale: float = 1, digits: int = 3) -> str:
    return "{:+.{n}f} ({:+.{n}f} to {:+.{n}f})".format(
        change.difference * scale, change.ci_low * scale, change.ci_high * scale, n=digits
    )


def gradients(run: list[Outcome]) -> list[bool]:
    """For each training group in turn, whether its rewards differ."""
    groups = grouped((o for o in run if o.split == "train" and o.reward is not None), lambda o: (o.step, o.group))
    return [len({outcome.reward for outcome in group}) > 1 for group in groups.values()]


def finals(outcomes: Outcomes, arm: str) -> dict[str, list[Outcome]]:
    return {name: [o for o in outcomes.runs[name] if o.split == "test"] for name in outcomes.named(arm)}


def permutation_p(a: list[float], b: list[float]) -> float:
    """Of all the ways to deal the values into two such sets, the share whose means lie at least as far apart."""
    both = a + b
    centre = fmean(both)
    gaps = [abs(fmean(dealt) - centre) for dealt in combinations(both, len(a))]
    return fmean(gap >= abs(fmean(a) - centre) - 1e-12 for gap in gaps)


def grpo_table(outcomes: Outcomes) -> Iterator[tuple[object, ...]]:
    yield "run", "base reward", "final reward", "difference by task", "difference by function"
    base = outcomes.of("grpo-base", "test")[0]
    for arm in ARMS:
        runs = finals(outcomes, arm)
        runs[f"**{arm}, mean of the seeds**"] = [outcome for final in runs.values() for outcome in final]
        for name, final in runs.items():
            change, clustered = by_task(base, final).reward, by_function(base, final).reward
            yield name, f"{change.reward_a:.3f}", f"{change.reward_b:.3f}", interval(change), interval(clustered)


def seeds_table(outcomes: Outcomes) -> Iterator[tuple[object, ...]]:
    """A whole run is one observation, since what differs between seeds is not in a run's own interval."""
    yield "runs of each", "final reward, GRPO", "final reward, shuffled", "p, exact and two-sided"
    grpo, shuffled = ([mean(final) for final in finals(outcomes, arm).values()] for arm in ARMS)
    spans = (f"{min(rewards):.3f} to {max(rewards):.3f}" for rewards in (grpo, shuffled))
    yield len(grpo), *spans, f"{permutation_p(grpo, shuffled):.3f}"


def repair_models(outcomes: Outcomes, run: str = "repair") -> dict[str, list[Outcome]]:
    tests = outcomes.of(f"{run}-base", "test") | outcomes.of(run, "test")
    return {{0: "base", 1: "warm start"}.get(step, f"GRPO to step {step}"): played for step, played in tests.items()}


def repair_table(outcomes: Outcomes, run: str = "repair") -> Iterator[tuple[object, ...]]:
    yield "model", "resolved", "reward", "points over the row above, by task", "by function"
    before = None
    for name, played in repair_models(outcomes, run).items():
        resolved = sum(outcome.resolved for outcome in played)
        changes = [interval(pair(before, played), 100, 1) if before else "" for pair in (by_task, by_function)]
        yield name, f"{resolved} of {len(played)} ({resolved / len(played):.1%})", f"{mean(played):.2f}", *changes
        before = played


def kinds_table(outcomes: Outcomes) -> Iterator[tuple[object, ...]]:
    models = {name: grouped(played, lambda o: o.kind) for name, played in repair_models(outcomes).items()}
    yield "kind", "tasks", *models
    for kind, played in sorted(models["base"].items(), key=lambda item: (-len(item[1]), item[0])):
        yield f"`{kind}`", len(played), *(sum(o.resolved for o in kinds[kind]) for kinds in models.values())


def curriculum_table(outcomes: Outcomes) -> Iterator[tuple[object, ...]]:
    yield "seed", "groups played", "with a gradient, uniform", "with a gradient, curriculum", "ratio"
    for name in outcomes.named("mixed"):
        seed = name.partition("-")[2]
        uniform, mixed = (gradients(outcomes.runs[f"{sampling}-{seed}"]) for sampling in ("uniform", "mixed"))
        yield seed, len(mixed), sum(uniform), sum(mixed), f"{fmean(mixed) / fmean(uniform):.1f}"


def tables(outcomes: Outcomes) -> Iterator[str]:
    pilot_table = partial(repair_table, run="pilot")
    for table in (grpo_table, seeds_table, repair_table, kinds_table, pilot_table, curriculum_table):
        head, *rows = ["| " + " | ".join(map(str, row)) + " |" for row in table(outcomes)]
        yield "\n".join([head, "|---" * (head.count("|") - 1) + "|", *rows])


def mean(outcomes: Iterable[Outcome], field: str = "reward") -> float:
    return fmean(getattr(outcome, field) for outcome in outcomes if outcome.reward is not None)


def draw(outcomes: Outcomes, picture: Path) -> None:
    from matplotlib.figure import Figure

    def curve(axes: Any, name: str, split: str, field: str, **style: Any) -> None:
        steps = outcomes.of(name, split)
        axes.plot(list(steps), [mean(played, field) for played in steps.values()], **style)

    figure = Figure(figsize=(13, 3.6), layout="constrained")
    grpo, repair, curriculum = figure.subplots(1, 3)
    for arm, style in zip(ARMS, ({"color": "C0"}, {"color": "C1", "linestyle": "--"}), strict=True):
        for number, name in enumerate(outcomes.named(arm)):
            curve(grpo, name, "train", "reward", label=None if number else arm, linewidth=1, **style)
    grpo.set(title="GRPO alone", xlabel="step", ylabel="reward in training")
    curve(repair, "repair", "train", "resolved", label="training, sampled", color="silver")
    curve(repair, "repair", "eval", "resolved", label="eval tasks", marker="o")
    curve(repair, "repair", "test", "resolved", label="test tasks", marker="s", linestyle="")
    repair.set(title="Warm start (step 1), then GRPO", xlabel="step", ylabel="share resolved", ylim=(-0.02, 1.3))
    for name in outcomes.named("mixed", "uniform"):
        totals = [0, *accumulate(gradients(outcomes.runs[name]))]
        curriculum.plot(totals, label=name, linestyle="--" if "uniform" in name else "-")
    curriculum.set(title="Curriculum", xlabel="groups played", ylabel="groups with a gradient")
    for axes in (grpo, repair, curriculum):
        axes.legend(frameon=False, loc="upper left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outcomes", type=Path, default=HERE / "outcomes")
    parser.add_argument("--picture", type=Path, help="Draw the curves into this file. Needs matplotlib.")
    options = parser.parse_args()
    outcomes = Outcomes(options.outcomes)
    print("\n\n".join(tables(outcomes)))
    if options.picture:
        draw(outcomes, options.picture)


if __name__ == "__main__":
    main()
