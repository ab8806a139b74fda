"""`darl kaggle push|status|pull`, and the command line of `push_to_hf.py`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepagents_rl.cli.options import ConfigFile, Overrides, kernel_settings, read_settings
from deepagents_rl.errors import DarlError

if TYPE_CHECKING:
    from deepagents_rl.publishing.release import Release

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the run, say what it would cost, and send nothing.")]
Files = Annotated[bool, typer.Option("--files", help="Also list the bundle's files, and show the whole config.")]
_LOG_LINES = 25


def push(
    config: ConfigFile = None,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    files: Files = False,
    doctor: Annotated[bool, typer.Option("--doctor", help="Run `darl doctor` there, which takes no GPU time.")] = False,
) -> None:
    """Check the run, upload the code and the secrets, and start the kernel. The same run.name resumes.

    With no config it runs the default recipe, `shortlist-4b`.
    """
    from deepagents_rl.cli.checks import require_services
    from deepagents_rl.publishing.release import launch, prepare

    settings, secrets = kernel_settings(config, overrides)
    release = prepare(settings, secrets, overrides or ())
    _show(release, files=files)
    require_services(settings, secrets)
    if dry_run:
        typer.echo("Nothing was sent.", err=True)
    else:
        typer.echo(launch(release, settings, Path("kaggle"), doctor=doctor))
        typer.echo("Started. Follow it with `darl kaggle status`.", err=True)


def status(
    config: ConfigFile = None,
    overrides: Overrides = None,
    once: Annotated[bool, typer.Option("--once", help="Print the status now, and do not wait.")] = False,
) -> None:
    """Follow the kernel until it ends, and show the end of its log. Fails if the kernel did."""
    from deepagents_rl.publishing.kaggle_account import KaggleAccount
    from deepagents_rl.publishing.release import kernel_id
    from deepagents_rl.publishing.watching import follow

    settings, secrets = read_settings(config, overrides)
    account = KaggleAccount()
    kernel = kernel_id(settings, account.username)
    for latest in follow(account, kernel):
        typer.echo(f"{time.strftime('%H:%M')} {kernel}: {latest.state}")
        if once and latest.is_active:
            return
    typer.echo(secrets.redact("\n".join(account.log(kernel).splitlines()[-_LOG_LINES:])), err=True)
    if latest.state != "complete":
        cause = f" ({latest.message})" if latest.message else ""
        raise DarlError(
            f"{kernel} ended as {latest.state}{cause}. `darl kaggle push` goes on from its last saved state."
        )


def pull(
    config: ConfigFile = None,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="A new folder. Default: runs/kaggle-<time>.")] = None,
) -> None:
    """Fetch the run folder and the log of a kernel that has ended."""
    from deepagents_rl.publishing import watching
    from deepagents_rl.publishing.kaggle_account import KaggleAccount
    from deepagents_rl.publishing.release import kernel_id

    settings, _ = read_settings(config, overrides)
    account = KaggleAccount()
    out = out or Path("runs", time.strftime("kaggle-%Y%m%d-%H%M%S"))
    watching.pull(account, kernel_id(settings, account.username), out)
    typer.echo(out)


def publish_app(folder: Path) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.command()
    def push_to_hf(
        config: ConfigFile = None, overrides: Overrides = None, dry_run: DryRun = False, files: Files = False
    ) -> None:
        """Upload the code to HF_REPO_ID, and leave kaggle/ ready for `kaggle kernels push -p kaggle`."""
        from deepagents_rl.publishing.release import kernel_id, prepare, publish

        settings, secrets = kernel_settings(config, overrides)
        release = prepare(settings, secrets, overrides or ())
        _show(release, files=files)
        if dry_run:
            typer.echo("Nothing was sent.", err=True)
            return
        publish(release, kernel_id(settings, secrets.get("KAGGLE_USERNAME")), folder)
        typer.echo(
            f"Next: kaggle kernels push -p {folder}\nThe kernel must find {', '.join(release.settings.required)} on "
            "Kaggle. `darl kaggle push` puts them there and starts it; docs/kaggle.md has the way by hand.",
            err=True,
        )

    return app


def _show(release: Release, *, files: bool) -> None:
    if files:
        for path, content in release.files.items():
            typer.echo(f"{len(content):>10}  {path}")
        typer.echo(f"The config:\n{release.settings.config}", err=True)
    typer.echo("\n".join(release.forecast), err=True)


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Train on a free Kaggle GPU.", no_args_is_help=True)
    for command in (push, status, pull):
        group.command()(command)
    app.add_typer(group, name="kaggle")
