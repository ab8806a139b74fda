"""The test runner's sections of the files that also hold a project's other settings."""

import re
import tomllib
from typing import Any

from deepagents_rl.tasks.trees import FILE, SYMLINK, Blob

SHARED_CONFIGS = frozenset({"setup.cfg", "pyproject.toml", "tox.ini"})

_SECTION_START = re.compile(rb"^(?=\[)", re.MULTILINE)
_RUNNER_SECTION = re.compile(rb"\[[^\]\n]{0,200}?(pytest|tox|testenv|coverage)", re.IGNORECASE)


def with_runner_settings_of(original: Blob | None, changed: Blob | None, path: str) -> Blob | None:
    """`changed` with the runner's settings as in `original`; `original` itself if they cannot be told apart."""
    old, new = (entry.data if entry else b"" for entry in (original, changed))
    if changed and changed.mode == SYMLINK:
        return original
    kept = _sections(old, runner=True)
    if [section.strip() for section in _sections(new, runner=True)] != [section.strip() for section in kept]:
        new = b"\n".join(_sections(new, runner=False) + kept)
        changed = Blob(FILE, new)
    # TOML can set a table from outside its section, and a plugin can be declared as an entry point.
    same = _toml_settings(new) == _toml_settings(old) if path.lower().endswith(".toml") else True
    return changed if same and new.count(b"pytest11") == old.count(b"pytest11") else original


def _sections(text: bytes, *, runner: bool) -> list[bytes]:
    return [section for section in _SECTION_START.split(text) if bool(_RUNNER_SECTION.match(section)) == runner]


def _toml_settings(text: bytes) -> Any:
    try:
        return tomllib.loads(text.decode()).get("tool", {}).get("pytest")
    except (ValueError, AttributeError, RecursionError):
        return "unreadable"
