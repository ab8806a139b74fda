"""`darl tasks`: list, check and make tasks."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from deepagents_rl.cli.options import AsJson, Overrides, read_settings

if TYPE_CHECKING:
    from rich.progress import Progress

    from deepagents_rl.config import Config
    from deepagents_rl.sandbox import Sandbox
    from deepagents_rl.secrets import Secrets

Spec = Annotated[str, typer.Argument(metavar="TASKS", help="PATH, PATH:split, hf:owner/name:split or sample.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="List, check and make tasks.", no_args_is_help=True, rich_markup_mode=None)
    for command in (show, check, make):
        group.command()(command)
    app.add_typer(group, name="tasks")


def show(spec: Spec, as_json: AsJson = False) -> None:
    """List tasks. With --json, print each as a row of a task file."""
    import json

    from deepagents_rl.logs import printable
    from deepagents_rl.tasks import load_tasks, task_to_row

    tasks = load_tasks(spec)
    width = max(len(task.instance_id) for task in tasks)
    for task in tasks:
        if as_json:
            print(json.dumps(task_to_row(task)))
            continue
        title = task.problem_statement.strip().partition("\n")[0].strip()[:80]
        counts = f"{len(task.fail_to_pass):>3} to fix {len(task.pass_to_pass):>4} to keep"
        print(printable(f"{task.instance_id:<{width}}  {task.split or '-':<5}  {counts}  {title}"))
    typer.echo(f"{len(tasks)} tasks{_tally(Counter(task.split for task in tasks if task.split))}", err=True)


def check(spec: Spec, as_json: AsJson = False, overrides: Overrides = None) -> None:
    """Check that each task's tests fail before its fix and pass after it, twice each."""
    from contextlib import closing
    from functools import partial

    from deepagents_rl.authoring.checking import check_task
    from deepagents_rl.authoring.parallel import in_order
    from deepagents_rl.errors import DarlError
    from deepagents_rl.grading.patch_grader import open_patch_grader
    from deepagents_rl.logs import printable
    from deepagents_rl.tasks import load_tasks

    config, secrets = read_settings(overrides=overrides)
    tasks = load_tasks(spec)
    sandbox = _sandbox(config, secrets, spec, needed=any(task.test_cmd for task in tasks))
    failed = 0
    with (
        open_patch_grader(config.grader, sandbox) as grader,
        closing(in_order(partial(check_task, grader), tasks, config.grader.workers, sandbox)) as results,
    ):
        for number, result in enumerate(results, 1):
            failed += not result.ok
            if as_json:
                print(result.to_json(), flush=True)
                continue
            lines = [f"[{number}/{len(tasks)}] {'ok    ' if result.ok else 'FAILED'} {result.instance_id}"]
            lines += [f"    {line}" for problem in result.problems for line in problem.message.splitlines()]
            print("\n".join(map(printable, lines)), flush=True)
    if failed:
        raise DarlError(f"{failed} of {len(tasks)} tasks failed the check. Mend them, or leave them out of training.")
    typer.echo(f"All {len(tasks)} tasks passed the check.", err=True)


def make(
    repo: Annotated[str, typer.Argument(help="A folder, a git URL or name==version.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    count: Annotated[int, typer.Option(min=1, help="How many tasks to make.")] = 200,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the bugs.")] = 0,
    hint: Annotated[
        Literal["symptom", "file", "function"], typer.Option(help="How closely a statement places the bug.")
    ] = "function",
    kind: Annotated[
        list[str] | None, typer.Option(help="Plant only this kind of bug, such as wrong_operator. Repeatable.")
    ] = None,
    requirement: Annotated[
        list[str] | None, typer.Option(help="A package that the tests need, in place of those detected. Repeatable.")
    ] = None,
    test_cmd: Annotated[str | None, typer.Option(help="The pytest command, in place of the one detected.")] = None,
    base_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server to rewrite statements.")] = None,
    model: Annotated[str | None, typer.Option(help="The model on that server.")] = None,
    overrides: Overrides = None,
) -> None:
    """Make tasks by planting bugs in a Python project that has pytest tests. Run it again to resume."""
    from deepagents_rl.authoring.planted.making import (
        ALL_KINDS,
        MakeOptions,
        check_replaceable,
        make_tasks,
        write_tasks,
    )
    from deepagents_rl.authoring.planted.statements import Rewriter
    from deepagents_rl.authoring.planted.survey import open_project
    from deepagents_rl.errors import DarlError, InputError
    from deepagents_rl.grading.patch_grader import open_patch_grader

    config, secrets = read_settings(overrides=overrides)
    if bool(base_url) != bool(model):
        raise InputError("Rewriting statements takes both --base-url and --model.")
    check_replaceable(out)
    rewriter = Rewriter(base_url, model, secrets.get("OPENAI_API_KEY")) if base_url and model else None
    options = MakeOptions(count, seed, hint, rewriter, config.grader.workers, tuple(kind or ALL_KINDS))
    sandbox = _sandbox(config, secrets, out.resolve(), needed=True)
    project = open_project(repo, sandbox, requirement or (), test_cmd)
    with open_patch_grader(config.grader, sandbox) as grader, _progress_bar() as bar:
        row = bar.add_task("", total=count)

        def report(kept: int, tried: int) -> None:
            bar.update(row, completed=kept, description=f"{tried} bugs tried")
            if bar.disable and tried % 10 == 0:
                typer.echo(f"{kept} of {count} tasks, from {tried} bugs tried", err=True)

        made = make_tasks(project, options, sandbox, grader, report)
    dropped = f"Dropped {made.rejected.total()} bugs{_tally(made.rejected)}."
    if not made.tasks:
        raise DarlError(f"No bug in {project.name} made a sound task. {dropped} Its tests must run its own functions.")
    write_tasks(out, made.tasks)
    splits = Counter(task.split for task in made.tasks)
    typer.echo(f"Wrote {len(made.tasks)} tasks{_tally(splits)} to {out}. {dropped}", err=True)
    if len(made.tasks) < count:
        typer.echo(f"That is fewer than the {count} asked for: every bug in the tested lines was tried.", err=True)


def _sandbox(config: Config, secrets: Secrets, spec: str | Path, *, needed: bool) -> Sandbox:
    from deepagents_rl.errors import DarlError
    from deepagents_rl.sandbox import Sandbox, protected_files

    sandbox = Sandbox(config.sandbox, protected_files(config, secrets, spec))
    if needed and not sandbox.can_execute:
        raise DarlError(f"Tests cannot be run here. {sandbox.explanation}")
    return sandbox


def _progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    return Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=120)


def _tally(counts: Counter[Any]) -> str:
    return f" ({', '.join(f'{number} {name}' for name, number in counts.most_common())})" if counts else ""
