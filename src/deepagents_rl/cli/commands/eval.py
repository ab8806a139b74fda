"""`darl eval`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from deepagents_rl.cli.options import (
    Adapter,
    BaseUrl,
    ConfigFile,
    Overrides,
    local_settings,
    one_model,
    trained_settings,
)
from deepagents_rl.errors import InputError, require_extra


def evaluate(
    out: Annotated[Path, typer.Option(help="The folder for episodes.jsonl. An unfinished evaluation there goes on.")],
    config_file: ConfigFile = None,
    overrides: Overrides = None,
    adapter: Adapter = None,
    base_url: BaseUrl = None,
    baseline: Annotated[
        Literal["bm25", "clues", "blind"] | None,
        typer.Option(help="Play a method that learns nothing: bm25 or clues in localize, or blind on planted bugs."),
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="Play tasks.test, not tasks.eval.")] = False,
    no_grade: Annotated[
        bool, typer.Option("--no-grade", help="Write predictions.jsonl to be graded elsewhere, and run no hidden test.")
    ] = False,
) -> None:
    """Play held-out tasks with a base model, an adapter, an API model or a baseline."""
    config, secrets = local_settings(config_file, overrides)
    one_model(adapter, base_url)
    if baseline and (adapter or base_url):
        raise InputError("--baseline plays no model. Leave out --adapter and --base-url.")
    if config_file is None and not baseline and (trained := trained_settings(config, secrets, adapter, base_url)):
        config, secrets = local_settings(None, overrides, trained)

    from deepagents_rl.agent.baselines import baseline_policy
    from deepagents_rl.agent.evaluation_folder import evaluate_into
    from deepagents_rl.agent.policy import Policy
    from deepagents_rl.agent.predicting import predict_into
    from deepagents_rl.envs.base import Environment

    if not (base_url or baseline):
        require_extra("train", "torch", "transformers", "peft")
        from deepagents_rl.model.hardware import find_hardware

        config = find_hardware().settle(config)  # the limits that training has here

    def open_policy(env: Environment) -> Policy:
        if baseline:
            return baseline_policy(baseline, env)
        if base_url:
            from deepagents_rl.agent.policies.api import ApiPolicy

            return ApiPolicy(base_url, config.model.id or "", secrets.get("OPENAI_API_KEY"))
        from deepagents_rl.agent.policies.local import open_local_policy

        return open_local_policy(config, adapter, secrets.get("HF_TOKEN"))

    subject = f"{config.model.id} at {base_url}" if base_url else adapter or config.model.id or "the default model"
    subject = f"the {baseline} baseline" if baseline else subject
    if no_grade:
        typer.echo(predict_into(out, config, secrets, subject, open_policy, "test" if test else "eval"))
        return
    for line in evaluate_into(out, config, secrets, subject, open_policy, "test" if test else "eval"):
        typer.echo(line)


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)
