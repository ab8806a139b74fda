"""`darl doctor`."""

from typing import Annotated

import typer

from deepagents_rl.cli.options import AsJson, ConfigFile, Overrides, kernel_settings, local_settings, read_settings
from deepagents_rl.errors import DarlError


def doctor(
    config: ConfigFile = None,
    overrides: Overrides = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Try only the GPU: train on random weights, with no network.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Try everything that a run needs, and say how to fix what fails.

    With no config it checks the default recipe if HF_REPO_ID is set, and otherwise the quick start.
    """
    from deepagents_rl.cli.checks import run_checks, run_gpu_checks

    if gpu:
        results, width = run_gpu_checks(read_settings(config, overrides)[0]), 15
    else:
        settings, secrets = kernel_settings(config, overrides)
        if config is None and not settings.hub.repo_id:
            settings, secrets = local_settings(None, overrides)
        results, width = run_checks(settings, secrets), 9
    failed = []
    for result in results:
        label = f"{result.status:<5} {result.check:<{width}} "
        typer.echo(result.to_json() if as_json else label + result.detail.replace("\n", "\n" + " " * len(label)))
        if result.status == "fail":
            failed.append(result.check)
    if failed:
        raise DarlError(f"These checks failed: {', '.join(failed)}.")


def register(app: typer.Typer) -> None:
    app.command()(doctor)
