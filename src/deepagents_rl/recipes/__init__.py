"""Ready runs for one Kaggle kernel. docs/recipes.md describes them.

`NAME.toml` is a plain config for a model of under 2B weights. `NAME-4b` is that config under `4b.toml`'s changes.
"""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from deepagents_rl.config import Config, load_config
from deepagents_rl.errors import InputError

DEFAULT = "shortlist-4b"

_FOLDER = Path(__file__).parent
_LARGE = "4b"


def recipe_names() -> list[str]:
    small = sorted(path.stem for path in _FOLDER.glob("*.toml") if path.stem != _LARGE)
    return [name for stem in small for name in (stem, f"{stem}-{_LARGE}")]


def recipe_named(path: Path) -> str | None:
    """The recipe that a config argument stands for. A file of the same name wins."""
    name, names = str(path).strip().lower(), recipe_names()
    if path.is_file():
        return None
    if name in names:
        return name
    if str(path) == path.stem and not path.exists():
        raise InputError(f"{path} is neither a file nor a recipe. The recipes are: {', '.join(names)}.")
    return None


def load_recipe(name: str, overrides: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> Config:
    """The recipe takes a config file's place: variables and overrides win over it."""
    stem = name.removesuffix(f"-{_LARGE}")
    tables = [_read(stem)]
    if stem != name:
        changes = _read(_LARGE)
        tables += [changes["all"], changes.get(stem, {})]
    values = {key: value for table in tables for key, value in _dotted(table)} | {"run.name": name}
    return load_config(None, overrides, variables, recipe=values)


def _read(stem: str) -> dict[str, Any]:
    return tomllib.loads((_FOLDER / f"{stem}.toml").read_text(encoding="utf-8"))


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
