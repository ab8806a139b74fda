"""Building the config from its layers: defaults < TOML < environment < `--set`."""

import difflib
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from deepagents_rl.config.environment import EnvConfig
from deepagents_rl.config.schema import Config
from deepagents_rl.config.section import Section
from deepagents_rl.errors import InputError
from deepagents_rl.textfiles import MAX_SETTINGS_BYTES, read_text

VARIABLES = {
    "TRAIN_MODEL_ID": "model.id",
    "HF_REPO_ID": "hub.repo_id",
    "SWE_GRADER_URL": "grader.url",
    "WANDB_PROJECT": "wandb.project",
    "LANGFUSE_HOST": "langfuse.host",
    "LANGFUSE_BASE_URL": "langfuse.host",
    "DARL_MODE": "run.mode",
    "DARL_GEN_TEMPERATURE": "train.temperature",
    "DARL_LOG_LEVEL": "run.log_level",
    "DARL_WANDB": "wandb.enabled",
    "DARL_LANGFUSE": "langfuse.enabled",
    "DARL_FORCE_FIRST_TOOL": "env.force_first_tool",
}


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key with its field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from config_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_config(
    path: Path | None = None,
    overrides: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    env: EnvConfig | None = None,
    recipe: Mapping[str, Any] | None = None,
) -> Config:
    """The config from a TOML file, environment variables and `key=value` overrides.

    `env` replaces the file's table, and `recipe` has dotted keys that stand in for a file.
    """
    text = read_text(path, MAX_SETTINGS_BYTES).removesuffix("\x1a") if path else ""
    tree = _parse_toml(text, path) | ({"env": env.model_dump(exclude_unset=True)} if env else {})
    origins = {key: f"{path}, line {number}" for key, number in _lines_of_keys(text)}
    for key, given in (recipe or {}).items():
        table, name = _table_of(tree, key)
        table[name] = given
    for variable, key in VARIABLES.items():
        if value := (variables or {}).get(variable, "").strip():
            _assign(tree, key, value)
            origins[key] = variable
    for override in overrides:
        key, equals, value = (part.strip() for part in override.partition("="))
        if not equals or not key:
            raise InputError(f"--set {override!r}: write it as key=value, such as train.steps=10.")
        _assign(tree, key, value)
        origins[key] = "--set"
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain(item, origins, path) for item in error.errors()[:20])) from None


def dump_config(config: Config, *, only_set: bool = False) -> str:
    """TOML that loads back to the same config. `only_set` leaves out what was never chosen."""
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True, exclude_unset=only_set))


def with_values(config: Config, values: Mapping[str, Any], *, overwrite: bool = True) -> Config:
    """A copy with dotted keys set. Without `overwrite` they act as defaults, under what the user chose."""
    tree = config.model_dump(exclude_unset=True)
    for key, value in values.items():
        table, name = _table_of(tree, key)
        if overwrite or name not in table:
            table[name] = value
    return Config.model_validate(tree)


def _parse_toml(text: str, path: Path | None) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        advice = ""
        if re.search(r"Unescaped|hex value|Escaped", str(error)):
            advice = " In a path, write / for each backslash."
        elif re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", text):
            advice = " It has curly quotes or invisible spaces, as pasted text may. Type them again."
        raise InputError(f"{path}: not valid TOML: {error}.{advice}") from error


def _lines_of_keys(text: str) -> Iterator[tuple[str, int]]:
    """Where plainly written keys are, for messages only: tomllib keeps no places."""
    prefix, repeats = "", Counter[str]()
    for number, line in enumerate(text.split("\n"), 1):
        if table := re.match(r"\s*(\[\[?)\s*([\w.-]{1,200})\s*]", line):
            prefix = f"{table[2]}.{repeats[table[2]]}." if table[1] == "[[" else f"{table[2]}."
            repeats[table[2]] += 1
            yield prefix[:-1], number
        elif key := re.match(r"\s*([\w.-]{1,200})\s*=", line):
            yield prefix + key[1], number


def _table_of(tree: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *tables, name = key.split(".")
    for table in tables:
        tree = tree.setdefault(table, {})
        if not isinstance(tree, dict):
            raise InputError(f"{key}: '{table}' is a value, so it has no keys under it.")
    return tree, name


def _assign(tree: dict[str, Any], key: str, text: str) -> None:
    table, name = _table_of(tree, key)
    field = dict(config_keys()).get(key)
    types = (field.annotation, *get_args(field.annotation)) if field else ()
    if text == "" and type(None) in types:
        table[name] = None
    elif field and field.annotation in (str, str | None) and text[:1] not in ("'", '"'):
        table[name] = text  # `run.name=1.10` is not a number
    else:
        try:
            table[name] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            table[name] = text


def _explain(error: Mapping[str, Any], origins: Mapping[str, str], path: Path | None) -> str:
    key = ".".join(map(str, error["loc"]))
    value = error["input"]
    while error["type"] == "extra_forbidden" and isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key += f".{name}"
    origin = origins.get(key, path or "config")
    if error["type"] != "extra_forbidden":
        message = error["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{origin}: {key}: {message}." if key else f"{origin}: {message}."
    known = [name for name, _ in config_keys()]
    same_ending = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = difflib.get_close_matches(key[:200], same_ending or known, n=1, cutoff=0 if same_ending else 0.6)
    hint = f"Did you mean {close[0]}?" if close else "docs/config.md lists the keys."
    return f"{origin}: unknown key {key}. {hint}"
