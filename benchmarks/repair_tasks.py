"""The task files of the repair experiment, in which an issue is one line of a failing test's error."""

import re
from pathlib import Path

from deepagents_rl.authoring.projects import write_tasks
from deepagents_rl.config import load_config
from deepagents_rl.envs.search_replace.environment import SearchReplaceEnv
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import load_tasks

MOST_LINES = 30
"""Of a function that is trained on. Longer ones would take most of the time."""


def write_repair_tasks(work: Path, settings: Path) -> None:
    config = load_config(settings)
    env = SearchReplaceEnv(config, Sandbox(config.sandbox))

    def is_short(task: Task) -> bool:
        lines = sum(len(window) for windows in env.shown(task).values() for window in windows)
        return len(task.extra["bug_kinds"]) == 1 and lines <= MOST_LINES

    train, tested = list(filter(is_short, load_tasks("ready:train"))), load_tasks("ready:test")
    ready = [*train, *load_tasks("ready:eval"), *tested]
    write_tasks(work / "errors.jsonl", [task.replace(problem_statement=error_of(task)) for task in ready])
    write_tasks(work / "named.jsonl", list(map(with_functions_named, tested)))


def error_of(task: Task) -> str:
    found = re.search(r"It fails with:\n`+\n(.{1,100})", task.problem_statement)
    return found[1] if found else "A test fails."


def with_functions_named(task: Task) -> Task:
    """For `blind` in `agent`, where nothing else would tell it the faulty functions."""
    names = " and ".join(f"`{place.partition('::')[2]}`" for place in task.extra["functions"])
    path, symptom = task.extra["functions"][0].partition("::")[0], task.problem_statement.partition(". ")[2]
    return task.replace(problem_statement=f"There is a bug in {names} in {path}. {symptom}")
