"""`darl export`: a run's patches, trajectories, successes or model, for other tools."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

import typer

from deepagents_rl.export.formats import FORMATS

_HELP = " ".join(f"{name}: {entry.summary}." for name, entry in FORMATS.items())


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    run: Annotated[str, typer.Argument(help="A run folder, eval folder or episode file. RUN@STEP picks one step.")],
    kind: Annotated[Literal[*FORMATS], typer.Option("--format", help=_HELP)],  # type: ignore[valid-type]
    out: Annotated[Path | None, typer.Option(help="The file or folder to write. Default: under RUN/export.")] = None,
    split: Annotated[Literal["train", "eval", "test"] | None, typer.Option(help="Take this split's episodes.")] = None,
) -> None:
    """Export a run's patches, trajectories, successful episodes or merged model."""
    from deepagents_rl.cli.options import read_settings
    from deepagents_rl.errors import InputError, require_extra
    from deepagents_rl.export.request import ExportRequest
    from deepagents_rl.runs.evaluations import EpisodeSource

    _, secrets = read_settings()
    source = EpisodeSource.parse(run)
    if not source.path.exists():
        raise InputError(f"{source.path} does not exist. Give the --out folder of `darl train` or `darl eval`.")
    chosen = FORMATS[kind]
    require_extra("train", *chosen.needs)
    out = out or source.folder / "export" / f"{kind}{chosen.suffix}"
    print(import_module(chosen.module).write(ExportRequest(source, split, out, secrets)), file=sys.stderr)
    print(out)
