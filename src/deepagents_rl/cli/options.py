"""The options that several commands share, and reading the config from them."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepagents_rl.errors import DarlError

if TYPE_CHECKING:
    from deepagents_rl.config import Config
    from deepagents_rl.secrets import Secrets

QUICK_START = Path(__file__).parents[1] / "quickstart.toml"

ConfigFile = Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", help="A config file.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a config key.")]
TaskSpec = Annotated[str, typer.Option("--tasks", help="PATH, PATH:split or hf:owner/name:split.")]
GraderUrl = Annotated[str | None, typer.Option("--grader", help="A home grader's URL; its token is SWE_GRADER_TOKEN.")]
EnvName = Annotated[str | None, typer.Option("--env", help="An environment, or yours as module:name. Default: agent.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON record a line.")]


def read_settings(path: Path | None = None, overrides: Sequence[str] | None = None) -> tuple[Config, Secrets]:
    """Read the secrets and the config, and send the package's log to stderr."""
    from deepagents_rl.config import load_config
    from deepagents_rl.logs import log_to
    from deepagents_rl.secrets import load_secrets

    secrets = load_secrets()
    config = load_config(path, overrides or (), secrets.values)
    logging.getLogger("deepagents_rl").handlers.clear()
    log_to(logging.StreamHandler(sys.stderr), secrets, config.run.log_level)
    return config, secrets


def with_flags(overrides: list[str] | None, env: str | None, grader: str | None) -> list[str]:
    flags = {"env.name": env, "grader.url": grader}
    return [*(overrides or ()), *(f"{key}={value}" for key, value in flags.items() if value is not None)]


def redact(message: str) -> str:
    from deepagents_rl.secrets import load_secrets

    with suppress(DarlError):  # the message may be about the secrets file itself
        return load_secrets().redact(message)
    return message
