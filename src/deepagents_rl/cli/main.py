"""`darl`. Each module of `commands` registers itself, and imports what is heavy only when it runs."""

from __future__ import annotations

import errno
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from deepagents_rl.cli import commands
from deepagents_rl.errors import DarlError
from deepagents_rl.interrupts import handling

if TYPE_CHECKING:
    import typer

_CTRL_C = 128 + signal.SIGINT


def build_app() -> typer.Typer:
    import typer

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
        with _stopped_by_signals():
            command()
    except DarlError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        _fail(f"{error}. Free some disk space, then run the command again." if full else str(error), 1)


@contextmanager
def _stopped_by_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM unwind the command, and are given as the cause of whatever failure comes of that."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with handling(handle, unless_ignored=(signal.SIGINT, signal.SIGTERM)):
        try:
            yield
        except BaseException as error:  # an import that is cut short may raise anything
            status = error.code if isinstance(error, SystemExit) else 1
            if not status or not (received or status == _CTRL_C):  # training has handlers of its own
                raise
            print("error: Interrupted before the command was done. It is safe to run it again.", file=sys.stderr)
            sys.exit(128 + received[0] if received else _CTRL_C)


def _fail(message: str, status: int) -> None:
    from deepagents_rl.cli.options import redact

    print(f"error: {redact(message)}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    run(lambda: build_app()())
