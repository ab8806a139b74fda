"""Which of a Hub dataset's files hold which split: by its card, or else by the usual file names."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from fsspec.implementations.memory import MemoryFileSystem

_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".jsonl.gz", ".json.gz", ".json")


def split_files(files: Sequence[str], card: Mapping[str, Any], config: str | None) -> dict[str, list[str]]:
    """The files of each split, by the rules of `datasets`. Raises `ValueError` if the card or `config` is at fault."""
    chosen = _config(card, config)
    folder = f"{inner}/" if (inner := str(chosen.get("data_dir") or "").strip("./")) else ""
    kinds = [[file for file in files if file.startswith(folder) and file.endswith(suffix)] for suffix in _SUFFIXES]
    declared = chosen.get("data_files")
    # A dataset with no card may hold the same rows in two formats.
    data = [file for kind in kinds for file in kind] if declared else max(kinds, key=len)
    # `datasets` is shown a listing of empty files, so it asks the Hub nothing and an outage cannot hide a file.
    listing, root = MemoryFileSystem(), f"memory://{uuid.uuid4().hex}/"
    listing.pipe({root + file.removeprefix(folder): b"" for file in ("README.md", *data)})
    try:
        patterns = sanitize_patterns(declared) if declared else get_data_patterns(root)
        splits = {str(split): _matching(root, globs) for split, globs in patterns.items()}
    except FileNotFoundError:
        return {}
    finally:
        listing.rm(root, recursive=True)
    return {split: [folder + file for file in found] for split, found in splits.items() if found}


def _matching(root: str, patterns: Sequence[object]) -> list[str]:
    found: list[str] = []
    for pattern in map(str, patterns):
        if "::" in pattern:  # fsspec would open what follows it, on this machine or any other
            raise ValueError(f"its card names {pattern[:80]!r}, which is no path in the dataset.")
        with suppress(FileNotFoundError):
            found += sorted(resolve_pattern(root + pattern.removeprefix("./"), root))
    return list(dict.fromkeys(url.partition(root.removeprefix("memory:/"))[2] for url in found))


def _config(card: Mapping[str, Any], wanted: str | None) -> Mapping[str, Any]:
    listed = card.get("configs")
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    configs = {str(entry.get("config_name", "default")): entry for entry in entries} or {"default": {}}
    marked = [name for name, entry in configs.items() if entry.get("default")]
    name = wanted or next(iter(marked), next(iter(configs)) if len(configs) == 1 else "default")
    if name not in configs:
        raise ValueError(f"name one of its configs, as hf:owner/name/CONFIG:split. It has: {', '.join(configs)}.")
    return configs[name]
