"""`darl compare`: is B better than A, and how sure can one be."""

import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deepagents_rl.cli.options import AsJson

if TYPE_CHECKING:
    from deepagents_rl.report.evaluations import Evaluation

_SIDE = "An episode file, an eval folder or a run folder. RUN@STEP picks an earlier evaluation."


def register(app: typer.Typer) -> None:
    app.command()(compare)


def compare(
    a: Annotated[str, typer.Argument(help=f"The baseline. {_SIDE}")],
    b: Annotated[str, typer.Argument(help="The one to judge, given in the same way.")],
    split: Annotated[
        Literal["eval", "test"] | None, typer.Option(help="Default: the split on which the two share most tasks.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two evaluations task by task: B minus A, with a 95% interval and an exact test."""
    from deepagents_rl.errors import DarlError, InputError
    from deepagents_rl.report import stats
    from deepagents_rl.report.evaluations import Source, best_pair

    first, second = best_pair(Source.parse(a).evaluations(split), Source.parse(b).evaluations(split))
    comparison = stats.compare(first.rows, second.rows)
    if comparison is None:
        if first.tasks & second.tasks:
            raise DarlError(
                f"Every task that {a} and {b} share was a fault on one side. Mend that, and evaluate again."
            )
        raise InputError(f"{a} and {b} have no task in common. Evaluate both on the same tasks.")

    notes = [_describe("A", a, first), _describe("B", b, second)]
    if unpaired := len(first.tasks | second.tasks) - comparison.n:
        notes.append(f"Tasks left out because one side has no score for them: {unpaired}.")
    if first.env and second.env and first.env != second.env:
        notes.append(f"A was played in {first.env} and B in {second.env}, so their scores mean different things.")
    if stats.direction(comparison) == "unclear":
        notes.append(stats.resolution_limit(comparison.n))
    print("\n".join(notes), file=sys.stderr)
    print(comparison.to_json() if as_json else stats.describe(comparison).replace(". ", ".\n"))


def _describe(side: str, name: str, evaluation: "Evaluation") -> str:
    counts = f"{len(evaluation.rows)} episodes, {len(evaluation.scored)} tasks scored"
    return f"{side}: {name}, {evaluation.label} ({counts})"
