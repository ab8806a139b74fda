"""One row of a task file or dataset, in any of the spellings and shapes in use, as a Task."""

import base64
import difflib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import fields
from deepagents_rl.tasks.patches.writing import reverse_patch

MAX_NESTING = 64
MAX_ID_CHARS = 256
MAX_FIELD_CHARS = 16_000_000

_SPELLINGS = {name: name for name in Task.model_fields if name != "extra"} | {
    "task_id": "instance_id",
    "docker_image": "image",
    "image_name": "image",
    "fail_to_pass_json": "fail_to_pass",
    "pass_to_pass_json": "pass_to_pass",
}
_LISTS = ("fail_to_pass", "pass_to_pass", "requirements")
_NUMBERS_READ_AS_TEXT = {"instance_id": (int,), "split": (int,), "python": (int, float)}
_PATCHES = ("patch", "test_patch", "setup_patch")


def field_for(column: str) -> str | None:
    """The Task field that a column fills, whatever its case and spacing."""
    return _SPELLINGS.get(re.sub(r"[ -]", "_", column.strip().lower()))


def misspelled_field(column: str) -> str | None:
    """The field that an unknown column's name is a letter or two away from."""
    close = [] if field_for(column) else difflib.get_close_matches(column.lower()[:80], _SPELLINGS, 1, cutoff=0.87)
    return _SPELLINGS[close[0]] if close else None


def is_pivot_row(row: Mapping[str, Any]) -> bool:
    """Whether the row is a recorded conversation, which only the pivot environment reads."""
    return row.get("responses_create_params") is not None and row.get("expected_action") is not None


def task_from_row(row: Mapping[str, Any], where: str, base: Path | None = None) -> Task:
    """Read a row. `where` is its place for messages, and a `repo` folder is relative to `base`."""
    runs_here = any(field_for(column) == "test_cmd" and value for column, value in row.items())
    values: dict[str, Any] = {}
    columns: dict[str, str] = {}
    extra: dict[str, Any] = {}
    for column, raw in row.items():
        field = field_for(column)
        try:
            # Without a test_cmd these two are another harness's, and hold such things as a `pip freeze`.
            if field is None or (field in ("requirements", "python") and not runs_here):
                extra[column] = json_safe(raw)
            elif value := _read(field, raw, base):
                if values.setdefault(field, value) != value:
                    raise ValueError(f"disagrees with '{columns[field]}', which means the same. Keep one of them.")
                columns[field] = column
        except ValueError as error:
            raise InputError(f"{where}, field '{column[:80]}': {error}") from error

    if "instance_id" not in values:
        raise InputError(f"{where}, field 'instance_id': missing or empty. Give every task an id of its own.")
    repo = values.get("repo")
    if repo and not {"sdist", "image"} & values.keys() and not fields.git_url(repo) and not _is_folder(repo):
        raise InputError(
            f"{where}, field 'repo': {fields.without_password(repo[:300])!r} is not a folder, a git URL or "
            "owner/name. A folder is given relative to the task file."
        )
    if _is_swesmith(row, values):
        values["setup_patch"], values["patch"] = values["patch"], reverse_patch(values["patch"])
        if "base_commit" in values:  # in older rows. It holds the bug already; the default branch and the image do not
            extra["bug_commit"] = values.pop("base_commit")
    return Task(**values, extra=extra)


def task_to_row(task: Task) -> dict[str, Any]:
    """The row that reads back as `task`, with SWE-bench's column names and no empty columns."""
    row = task.model_dump(exclude={"extra"}, exclude_defaults=True)
    named = {name.upper() if name.endswith("_to_pass") else name: value for name, value in row.items()}
    return named | {column: value for column, value in task.extra.items() if column not in named}


def json_safe(value: Any, depth: int = 0) -> Any:
    """A value as JSON can hold it: Parquet also has dates, decimals and bytes."""
    if depth > MAX_NESTING:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep. Flatten it, or store it as text.")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): json_safe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _is_swesmith(row: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Whether this is a row of SWE-smith as published, whose `patch` plants the bug."""
    named = "swesmith" in f"{values.get('image', '')} {values.get('repo', '')}".lower()
    rewritten = {"setup_patch", "eval_script", "test_cmd"} & values.keys() or "install_config" in row
    return named and "patch" in values and not rewritten and ("image_name" in row or "base_commit" not in values)


def _is_folder(path: str | Path) -> bool:
    return os.path.isdir(path)  # unlike Path.is_dir, it bears an overlong name


def _read(field: str, raw: Any, base: Path | None) -> Any:
    if raw is None or (isinstance(raw, float) and math.isnan(raw)):  # pandas writes NaN for an empty cell
        return None
    if field in _LISTS:
        items = _list(raw, field)
        return tuple(map(fields.requirement, items)) if field == "requirements" else items
    text = _text(raw, field)
    if not text.strip():
        return None
    if field in _PATCHES:
        return _patch(text)
    if field in ("problem_statement", "eval_script"):
        return text
    if "\0" in text:
        raise ValueError("holds a NUL character. Remove it.")
    if field == "repo":
        return _repo(text.strip(), base)
    return _CHECKS.get(field, str)(text.strip())


def _text(raw: Any, field: str) -> str:
    if field == "python" and raw in (3.1, 3.2):
        raise ValueError(f'as a number, {raw}0 is read as {raw}. Put the version in quotes: "{raw}0".')
    if type(raw) in _NUMBERS_READ_AS_TEXT.get(field, ()):
        return str(raw)
    if not isinstance(raw, str):
        raise ValueError(f"expected text, found {type(raw).__name__}. Write it as one string in quotes.")
    if len(raw) > MAX_FIELD_CHARS:
        raise ValueError(f"longer than the limit of {MAX_FIELD_CHARS:,} characters. Shorten it, or leave the task out.")
    try:
        raw.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start + 1} is half of a Unicode pair. Remove it.") from error
    return raw


def _list(raw: Any, field: str) -> tuple[str, ...]:
    if isinstance(raw, str):
        text = _text(raw, field).strip()
        try:
            raw = json.loads(text) if text.startswith("[") or text == "null" else text.splitlines()
        except (ValueError, RecursionError) as error:
            raise ValueError('not a JSON list. Write it like ["first", "second"], with double quotes.') from error
    if not isinstance(raw, list | tuple | None) or not all(isinstance(item, str) for item in raw or ()):
        raise ValueError('expected a list of strings. Write it like ["first", "second"].')
    return tuple(dict.fromkeys(item.strip() for item in raw or () if item.strip()))


def _patch(text: str) -> str:
    """A patch without the tags that the `*_oracle` datasets put round it."""
    if not text.lstrip().startswith("<patch>"):
        return text
    body = text.strip().removeprefix("<patch>").removesuffix("</patch>").strip("\n")
    return body + "\n" if body.strip() else ""


def _repo(text: str, base: Path | None) -> str:
    if base is not None:
        for spelling in (text, text.replace("\\", "/")):
            if _is_folder(folder := base / os.path.expanduser(spelling)):
                return str(folder.resolve())
    if fields.git_url(text.rstrip("/")):
        return text.rstrip("/")
    # Anchored, so that it is never looked for in the working directory.
    return os.path.normpath(base / text) if base is not None and text.startswith(".") else text


def _instance_id(text: str) -> str:
    if len(text) > MAX_ID_CHARS or not text.isprintable():
        raise ValueError(f"an id is one line of at most {MAX_ID_CHARS} printable characters. Rename the task.")
    return text


def _sdist(text: str) -> str:
    fields.release(text)
    return text.replace(" ", "")


_CHECKS: dict[str, Callable[[str], str]] = {
    "instance_id": _instance_id,
    "base_commit": fields.revision,
    "python": fields.python_version,
    "sdist": _sdist,
}
