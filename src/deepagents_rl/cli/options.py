"""The options that several commands share, and reading the config from them."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepagents_rl.errors import DarlError, InputError

if TYPE_CHECKING:
    from deepagents_rl.config import Config
    from deepagents_rl.config.environment import EnvConfig
    from deepagents_rl.secrets import Secrets

QUICK_START = Path(__file__).parents[1] / "quickstart.toml"
TRIAL = QUICK_START.with_name("trial.toml")

ConfigFile = Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", help="A config file, or a recipe's name.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a config key.")]
TaskSpecs = Annotated[
    list[str], typer.Option("--tasks", help="PATH, PATH:split, hf:owner/name:split or ready:split. Repeatable.")
]
GraderUrl = Annotated[str | None, typer.Option("--grader", help="A home grader's URL; its token is SWE_GRADER_TOKEN.")]
RayAddress = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Run the tests on the Ray cluster at HOST:PORT.")
]
EnvName = Annotated[str | None, typer.Option("--env", help="An environment, or yours as module:name. Default: agent.")]
Adapter = Annotated[str | None, typer.Option(help="An adapter: a folder, or owner/name@revision.")]
BaseUrl = Annotated[
    str | None, typer.Option(help="An OpenAI-compatible server that has model.id; its key is OPENAI_API_KEY.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON record a line.")]


def read_settings(
    path: Path | None = None, overrides: Sequence[str] | None = None, *, env: EnvConfig | None = None
) -> tuple[Config, Secrets]:
    """Read the secrets and the config or recipe, and send the package's log to stderr. `env` replaces a file's."""
    from deepagents_rl.config import load_config
    from deepagents_rl.logs import log_to
    from deepagents_rl.recipes import load_recipe, recipe_named
    from deepagents_rl.secrets import load_secrets

    secrets = load_secrets()
    if recipe := path and recipe_named(path):
        config = load_recipe(recipe, overrides or (), secrets.values)
    else:
        config = load_config(path, overrides or (), secrets.values, env)
    logging.getLogger("deepagents_rl").handlers.clear()
    log_to(logging.StreamHandler(sys.stderr), secrets, config.run.log_level)
    return config, secrets


def local_settings(
    path: Path | None, overrides: Sequence[str] | None, env: EnvConfig | None = None
) -> tuple[Config, Secrets]:
    """The settings of a run on this machine. With no config, they are the quick start's, or a trial's."""
    overrides = list(overrides or ())
    if _left_to_default(path, overrides, "tasks."):
        # secrets.json names these for real runs. The quick start must not take a repository's plain revision names.
        remote = {"HF_REPO_ID": "hub.repo_id", "SWE_GRADER_URL": "grader.url"}
        overrides[:0] = [f"{key}=" for name, key in remote.items() if not os.environ.get(name, "").strip()]
    default = QUICK_START if _left_to_default(path, overrides, ("tasks.", "sft.episodes")) else TRIAL
    return read_settings(path or default, overrides, env=env)


def one_model(adapter: str | None, base_url: str | None) -> None:
    if adapter and base_url:
        raise InputError("Give --adapter or --base-url, not both.")


def trained_settings(config: Config, secrets: Secrets, adapter: str | None, base_url: str | None) -> EnvConfig | None:
    """The prompt and limits that the chosen model was trained with, for a command that was given no config."""
    from deepagents_rl.agent.trained import trained_env

    model, log = adapter or config.model.id, logging.getLogger(__name__)
    if not model or not (env := trained_env(model, base_url, secrets)):
        return None
    if ":" in env.name and env.name != config.env.name:  # a model must not choose what code is imported
        log.warning("%s was trained in the plug-in %r. To play it there, add --set env.name=…", model, env.name)
        return None
    log.info("Using the prompt and limits that %s was trained with.", "the served model" if base_url else model)
    return env


def kernel_settings(path: Path | None, overrides: Sequence[str] | None) -> tuple[Config, Secrets]:
    """The settings of a run on Kaggle. With no config, they are the default recipe's, unless `tasks.train` is set."""
    from deepagents_rl.recipes import DEFAULT

    path = Path(DEFAULT) if _left_to_default(path, overrides or (), "tasks.train") else path
    return read_settings(path, overrides)


def _left_to_default(path: Path | None, overrides: Sequence[str], keys: str | tuple[str, ...]) -> bool:
    """Whether the user gave no config, and set no key that starts with `keys`."""
    return path is None and not any(item.strip().startswith(keys) for item in overrides)


def with_flags(overrides: list[str] | None, env: str | None, grader: str | None) -> list[str]:
    flags = {"env.name": env, "grader.url": grader}
    return [*(overrides or ()), *(f"{key}={value}" for key, value in flags.items() if value is not None)]


def redact(message: str) -> str:
    from deepagents_rl.secrets import load_secrets

    with suppress(DarlError):  # the message may be about the secrets file itself
        return load_secrets().redact(message)
    return message
