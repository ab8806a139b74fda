"""`darl compare`: is B better than A, and how sure can one be."""

import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deepagents_rl.cli.options import AsJson
from deepagents_rl.errors import DarlError, InputError

if TYPE_CHECKING:
    from deepagents_rl.runs.scores.comparing import Contrast, Evaluation

_SIDE = "An episode file, an eval folder or a run folder. RUN@STEP picks an earlier evaluation."


def register(app: typer.Typer) -> None:
    app.command()(compare)


def compare(
    a: Annotated[str, typer.Argument(help=f"The baseline. {_SIDE}")],
    b: Annotated[str, typer.Argument(help="The one to judge, given in the same way.")],
    split: Annotated[
        Literal["eval", "test"] | None, typer.Option(help="Default: the split on which the two share most tasks.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="A rule that differs on purpose, such as env.max_turns. The result says so."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two evaluations task by task: B minus A, with a 95% interval and an exact test."""
    from deepagents_rl.runs.evaluations import EpisodeSource
    from deepagents_rl.runs.scores import stats
    from deepagents_rl.runs.scores.comparing import best_contrast

    pair = best_contrast(
        EpisodeSource.parse(a).evaluations(split), EpisodeSource.parse(b).evaluations(split), vary or ()
    )
    first, second, comparison = pair.before, pair.after, pair.comparison
    if comparison is None:
        raise _refusal(f"{a} and {b}", pair)

    notes = [_describe("A", a, first), _describe("B", b, second)]
    if unpaired := len(first.tasks | second.tasks) - len(first.scored & second.scored):
        notes.append(f"Tasks left out because one side has no score for them: {unpaired}.")
    if pair.resolved == "unclear":
        notes.append(stats.resolution_limit(comparison.n))
    print("\n".join(notes), file=sys.stderr)
    print(comparison.to_json() if as_json else stats.describe(comparison, "\n"))


def _refusal(names: str, pair: "Contrast") -> DarlError:
    from deepagents_rl.runs.conditions import Effect

    message = f"{names} cannot be compared, as {pair.obstacle}."
    if changes := pair.blocking:
        message += " Evaluate both under one config with `darl eval`."
        if all(change.effect is not Effect.MEANING for change in changes):
            message += f" To measure that very difference, add {' '.join(f'--vary {c.rule}' for c in changes)}."
        return InputError(message)
    if pair.shared:
        return DarlError(f"{message} Mend that, and evaluate again.")
    return InputError(f"{message} Evaluate both on the same tasks.")


def _describe(side: str, name: str, evaluation: "Evaluation") -> str:
    model = f", played by {evaluation.conditions.model}" if evaluation.conditions.model else ""
    counts = f"{len(evaluation.rows)} episodes, {len(evaluation.scored)} tasks scored"
    return f"{side}: {name}, {evaluation.label} ({counts}){model}"
