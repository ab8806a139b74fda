"""Reading the prompts of SWE-bench's `*_oracle` datasets, which hold the files that a fix touches."""

import re

from deepagents_rl.config.environment import SearchReplaceConfig
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import task_from_row, task_to_row

_START = re.compile(r"\[start of (.+)\]")


def listed_files(text: str) -> dict[str, str]:
    """The files between `[start of path]` and `[end of path]`, without their line numbers."""
    files: dict[str, str] = {}
    path, body = None, list[str]()
    # An issue may quote a listing. No numbered line can be `<code>`, so the last one opens the real files.
    for line in text.rpartition("\n<code>\n")[2].split("\n"):
        if path is None:
            if start := _START.fullmatch(line):
                path, body = start[1], []
        elif line.startswith("[end of ") and line[8:-1] == path:
            files[path] = "\n".join(_unnumbered(body))
            path = None
        else:
            body.append(line)
    return files


def with_columns(task: Task, settings: SearchReplaceConfig) -> Task:
    """The task with its issue and its fix taken from the configured columns."""
    row = task_to_row(task)
    for key in ("issue_column", "files_column", "patch_column"):
        column = getattr(settings, key)
        if column != SearchReplaceConfig.model_fields[key].default and not isinstance(row.get(column), str):
            raise InputError(
                f"{task.instance_id}, field {column!r}: missing, or not text. "
                f"Set env.search_replace.{key} to one of: {', '.join(list(row)[:30])}."
            )
    issue = row.get(settings.issue_column) or listing_of(task, settings)
    fix = task_from_row({"instance_id": task.instance_id, "patch": row.get(settings.patch_column)}, task.instance_id)
    return task.replace(problem_statement=_issue_in(issue), patch=fix.patch)


def listing_of(task: Task, settings: SearchReplaceConfig) -> str:
    listing = task.extra.get(settings.files_column)
    return listing if isinstance(listing, str) else ""


def _unnumbered(lines: list[str]) -> list[str]:
    parts = [line.partition(" ") for line in lines]
    numbered = all(part[0] == str(number) for number, part in enumerate(parts, 1))
    return [part[2] for part in parts] if numbered else lines


def _issue_in(text: str) -> str:
    """What a whole prompt has in its `<issue>` tags. Any other text is the issue itself."""
    issue, closed, _ = text.partition("<issue>\n")[2].rpartition("\n</issue>\n")
    return issue if closed and "\n[start of " in text else text
