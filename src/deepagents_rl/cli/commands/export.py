"""`darl export`: a run's patches, trajectories, successes or model, for other tools."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

_FORMATS = (
    "predictions: the last evaluation's patches, for the SWE-bench harness. atif: Harbor trajectories. "
    "sft: successful training episodes, as a chat dataset. merged: a standalone model."
)


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    run: Annotated[str, typer.Argument(help="A run folder, eval folder or episode file. RUN@STEP picks one step.")],
    kind: Annotated[Literal["predictions", "atif", "sft", "merged"], typer.Option("--format", help=_FORMATS)],
    out: Annotated[Path | None, typer.Option(help="The file or folder to write. Default: under RUN/export.")] = None,
    split: Annotated[Literal["train", "eval", "test"] | None, typer.Option(help="Take this split's episodes.")] = None,
) -> None:
    """Export a run's patches, trajectories, successful episodes or merged model."""
    from deepagents_rl.cli.options import read_settings
    from deepagents_rl.errors import InputError, require_extra
    from deepagents_rl.export.writing import write_atif, write_predictions, write_sft
    from deepagents_rl.runs.evaluations import EpisodeSource

    _, secrets = read_settings()
    source = EpisodeSource.parse(run)
    if not source.path.exists():
        raise InputError(f"{source.path} does not exist. Give the --out folder of `darl train` or `darl eval`.")
    out = out or source.folder / "export" / (kind if kind in ("atif", "merged") else f"{kind}.jsonl")
    if kind == "merged":
        if split:
            raise InputError("--split chooses episodes, and a merged model has none. Leave it out.")
        require_extra("train", "torch", "transformers", "peft")
        from deepagents_rl.export.merged import merge

        distance = merge(source.path, source.step, out, secrets.get("HF_TOKEN"))
        print(f"Merged. Its next-token probabilities are within {distance:.3%} of base plus adapter.", file=sys.stderr)
    else:
        write = {"predictions": write_predictions, "atif": write_atif, "sft": write_sft}[kind]
        print(f"Episodes exported: {write(source, split, out)}", file=sys.stderr)
    print(out)
