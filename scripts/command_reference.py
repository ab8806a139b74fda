"""Print docs/commands.md from the commands' own help: python -m scripts.command_reference > docs/commands.md"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from typer.main import get_command

from deepagents_rl.cli.commands.kaggle import publish_app
from deepagents_rl.cli.main import build_app
from deepagents_rl.grading.service.command import serve
from scripts.config_reference import table

INTRODUCTION = """\
# Commands

<!-- Written by scripts/command_reference.py. Change the help texts in the source, then run it. -->

This page holds what each command prints for `--help`. `--set` takes any [config key](config.md), and may be repeated.

The exit status is 0 if a command did its job, 1 if it could not, and 2 if its input was bad. Ctrl-C gives 130, and
SIGTERM gives 143. The training loop is an exception: on either signal it saves its state and exits with 1.
"""


def commands() -> dict[str, Any]:
    """Every command that a user can type, by the words that start it."""
    grader = typer.Typer(add_completion=False, rich_markup_mode=None)
    grader.command()(serve)
    apps = {"darl": build_app(), "python grader/server.py": grader, "python push_to_hf.py": publish_app(Path("kaggle"))}
    return dict(leaf for name, app in apps.items() for leaf in _leaves(name, get_command(app)))


def _leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, child in sorted(getattr(command, "commands", {}).items()):
        yield from _leaves(f"{name} {word}", child)


def _section(name: str, command: Any) -> str:
    context = typer.Context(command, info_name=name)
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [[f"`{spelling}`", " ".join(meaning.split())] for spelling, meaning in records]
    usage = " ".join([name, *command.collect_usage_pieces(context)])
    heading = f"## `{name}`\n\n{inspect.cleandoc(command.help)}\n\n```text\n{usage}\n```\n\n"
    return heading + table(["argument or option", "meaning"], rows)


def reference() -> str:
    found = commands()
    links = [f"[`{name}`](#{re.sub(r'[./]', '', name).replace(' ', '-')})" for name in found]
    return "\n".join([INTRODUCTION, ",\n".join(links) + "\n", *(_section(*item) for item in found.items())])


if __name__ == "__main__":
    print(reference(), end="")
