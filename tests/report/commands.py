"""The real command line, in this process."""

import contextlib
import io
import logging
from types import SimpleNamespace

from deepagents_rl.cli.main import build_app, run


def call(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    logger = logging.getLogger("deepagents_rl")
    handlers, level = list(logger.handlers), logger.level
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            run(lambda: build_app()([str(argument) for argument in arguments]))
        except SystemExit as stop:
            status = stop.code
        finally:
            logger.handlers[:] = handlers
            logger.setLevel(level)
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())
