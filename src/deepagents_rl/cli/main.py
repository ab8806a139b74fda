"""`darl`. Each module of `commands` registers itself, and imports what is heavy only when it runs."""

import errno
import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module

import typer

from deepagents_rl.cli import commands
from deepagents_rl.errors import DarlError


def build_app() -> typer.Typer:
    app = typer.Typer(
        name="darl",
        help="Train a small open model into a better coding agent, and prove that it got better.",
        callback=lambda: None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def run(command: Callable[[], object]) -> None:
    """Run a command line, turning the errors that a user can act on into a message and an exit status."""
    try:
        command()
    except DarlError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        _fail(f"{error}. Free some disk space, then run the command again." if full else str(error), 1)


def _fail(message: str, status: int) -> None:
    from deepagents_rl.cli.options import redact

    print(f"error: {redact(message)}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    run(build_app())
