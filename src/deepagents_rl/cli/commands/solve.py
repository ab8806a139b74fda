"""`darl solve`: a model works on a copy of the user's repository, and its patch is printed."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deepagents_rl.cli.options import Adapter, BaseUrl, Overrides, one_model
from deepagents_rl.cli.own_issue import Issue, Repo, chosen_model, describe_turn, harmless, read_issue, say

if TYPE_CHECKING:
    from deepagents_rl.agent.solving import Candidate
    from deepagents_rl.records import Turn


def register(app: typer.Typer) -> None:
    app.command()(solve)


def solve(
    repo: Repo,
    issue: Issue,
    adapter: Adapter = None,
    base_url: BaseUrl = None,
    test_cmd: Annotated[str | None, typer.Option(help="A shell line that exits 0 once the issue is fixed.")] = None,
    requirement: Annotated[
        list[str] | None, typer.Option(help="A package for --test-cmd. Default: the project's own, and pytest.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=1000, help="Tries to choose from.")] = 1,
    apply: Annotated[bool, typer.Option("--apply", help="Change REPO's files, unless --test-cmd fails.")] = False,
    config_file: Annotated[
        Path | None, typer.Option("--config", help="A config file. Default: the model's own prompt and limits.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Have a base model, an adapter or an API model fix an issue, and print the patch."""
    from deepagents_rl.agent import solving
    from deepagents_rl.agent.policy import EpisodeJob
    from deepagents_rl.cli.options import read_settings, trained_settings
    from deepagents_rl.envs.registry import env_class, make_env
    from deepagents_rl.errors import InputError
    from deepagents_rl.sandbox import Sandbox, protected_files

    config, secrets = read_settings(config_file, overrides)
    one_model(adapter, base_url)
    trained = None if config_file else trained_settings(config, secrets, adapter, base_url)
    if trained and not env_class(trained.name).needs_answer:
        config, secrets = read_settings(None, overrides, env=trained)
    elif trained and trained.name == "localize":
        say("This model was trained to find the files to change, and not to change them. `darl locate` asks it that.")
    if env_class(config.env.name).needs_answer:
        raise InputError(
            f"env.name: {config.env.name} is built on a known answer, so it cannot work on a new issue. "
            "Add --set env.name=agent, or shell."
        )
    if requirement and not test_cmd:
        raise InputError("--requirement installs packages for --test-cmd. Give that too.")
    if apply and not Path(repo).expanduser().is_dir():
        raise InputError("--apply needs REPO to be a folder on this machine. Clone it first.")
    task = solving.repository_task(repo, read_issue(issue), test_cmd, requirement or None)
    config, load = chosen_model(config, secrets, adapter, base_url)
    sandbox = Sandbox(config.sandbox, protected_files(config, secrets))
    env = make_env(config, sandbox)
    say(sandbox.explanation)
    env.prepare(task)
    tests = solving.UserTests(sandbox, task, config.grader.timeout_s) if task.test_cmd else None

    def show(job: EpisodeJob, turn: "Turn") -> None:
        say(secrets.redact(describe_turn(turn, f"[try {job.sample + 1}] " if samples > 1 else "")))

    _deliver(solving.solve(env, load(), task, tests, samples, show), Path(task.repo or "") if apply else None)


def _deliver(best: "Candidate | None", folder: Path | None) -> None:
    from deepagents_rl.errors import DarlError
    from deepagents_rl.tasks.patches.applying import apply_patch
    from deepagents_rl.tasks.patches.parsing import PatchError, patch_bytes

    if best is None:
        say("The model changed nothing. Try more --samples, or name the file in the issue.")
    else:
        sys.stdout.buffer.write(patch_bytes(harmless(best.patch) if sys.stdout.isatty() else best.patch))
        sys.stdout.flush()
        verdict = {None: "It is untested", True: "It passes --test-cmd", False: "No patch passes --test-cmd"}
        say(f"This is the patch of try {best.sample + 1}. {verdict[best.passed]}.")
    if folder is None:
        return
    if best is None or best.passed is False:
        raise DarlError(f"There is no patch fit to apply, so {folder} is unchanged.")
    try:
        apply_patch(folder, best.patch)
    except PatchError as error:
        raise DarlError(
            f"The patch no longer fits {folder}, which is unchanged ({error}). Apply it by hand."
        ) from error
    say(f"Applied to {folder}.")
