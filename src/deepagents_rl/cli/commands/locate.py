"""`darl locate`: a model says where in the user's repository an issue must be fixed."""

from pathlib import Path
from typing import Annotated

import typer

from deepagents_rl.cli.options import Adapter, BaseUrl, Overrides, one_model
from deepagents_rl.cli.own_issue import Issue, Repo, chosen_model, describe_turn, harmless, read_issue, say


def register(app: typer.Typer) -> None:
    app.command()(locate)


def locate(
    repo: Repo,
    issue: Issue,
    adapter: Adapter = None,
    base_url: BaseUrl = None,
    config_file: Annotated[
        Path | None, typer.Option("--config", help="A config or a recipe. Default: the model's own prompt and limits.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Have a model name the files in which an issue must be fixed, and print them."""
    from deepagents_rl.agent import solving
    from deepagents_rl.cli.options import read_settings, trained_settings
    from deepagents_rl.config import with_values
    from deepagents_rl.envs.localize import LocalizeEnv
    from deepagents_rl.sandbox import Sandbox, protected_files

    config, secrets = read_settings(config_file, overrides)
    one_model(adapter, base_url)
    if trained := None if config_file else trained_settings(config, secrets, adapter, base_url):
        config, secrets = read_settings(None, overrides, env=trained)
    task = solving.repository_task(repo, read_issue(issue))
    config, load = chosen_model(with_values(config, {"env.name": "localize"}), secrets, adapter, base_url)
    env = LocalizeEnv(config, Sandbox(config.sandbox, protected_files(config, secrets)))
    places = solving.locate(env, load(), task, lambda _, turn: say(secrets.redact(describe_turn(turn, ""))))
    for place in places:
        typer.echo(harmless(place))
    if not places:
        say("The model named no file of this repository.")
