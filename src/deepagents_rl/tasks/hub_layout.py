"""Which of a Hub dataset's files hold which split: by its card, or else by the usual file names."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".jsonl.gz", ".json.gz", ".json")
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def split_files(files: Sequence[str], card: Mapping[str, Any], config: str | None) -> dict[str, list[str]]:
    """The files of each split, in order. Raises `ValueError` if `config` does not settle which to read."""
    data = sorted(file for file in files if _is_data(file))
    chosen = _config(card, config)
    if folder := str(chosen.get("data_dir") or "").strip("./"):
        folder += "/"
    inside = [file.removeprefix(folder) for file in data if file.startswith(folder)]
    splits = _declared(inside, chosen["data_files"]) if chosen.get("data_files") else _by_name(inside)
    return {split: [folder + file for file in found] for split, found in splits.items() if found}


def _is_data(file: str) -> bool:
    parts = file.split("/")
    return file.endswith(_SUFFIXES) and parts[-1] not in _NOT_DATA and not any(p.startswith(".") for p in parts)


def _config(card: Mapping[str, Any], wanted: str | None) -> Mapping[str, Any]:
    listed = card.get("configs")
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    configs = {str(entry.get("config_name", "default")): entry for entry in entries} or {"default": {}}
    marked = [name for name, entry in configs.items() if entry.get("default")]
    name = wanted or next(iter(marked), next(iter(configs)) if len(configs) == 1 else "default")
    if name not in configs:
        raise ValueError(f"name one of its configs, as hf:owner/name/CONFIG:split. It has: {', '.join(configs)}.")
    return configs[name]


def _declared(files: list[str], data_files: Any) -> dict[str, list[str]]:
    if isinstance(data_files, dict):
        patterns = data_files
    elif isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
        patterns = {entry.get("split", "train"): entry.get("path", []) for entry in data_files}
    else:
        patterns = {"train": data_files}
    splits = {}
    for split, paths in patterns.items():
        globs = [str(path).removeprefix("./").split("/") for path in (paths if isinstance(paths, list) else [paths])]
        splits[str(split)] = list(dict.fromkeys(f for glob in globs for f in files if _matches(f.split("/"), glob)))
    return splits


def _matches(parts: list[str], glob: list[str]) -> bool:
    """`*` stays within a folder, and `**` spans any number of them."""
    reached = {0}
    for pattern in glob:
        if pattern == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], pattern)}
    return len(parts) in reached


def _by_name(files: list[str]) -> dict[str, list[str]]:
    # A dataset may hold the same rows in two formats.
    kinds = ([file for file in files if file.endswith(suffix)] for suffix in _SUFFIXES)
    files = max(kinds, key=len)
    splits: dict[str, list[str]] = {}
    for file in files:
        if shard := _SHARD.fullmatch(file):
            splits.setdefault(shard[1], []).append(file)
    for folder_or_name in (0, 2):
        if not any(splits.values()):
            words = {file: set(re.split(r"[-._ /0-9]", file.rpartition("/")[folder_or_name])) for file in files}
            splits = {split: [file for file in files if words[file] & names] for split, names in _SPLIT_WORDS.items()}
    return splits if any(splits.values()) else {"train": files}
