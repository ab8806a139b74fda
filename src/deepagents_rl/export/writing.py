"""Choosing the episodes for an export, and writing it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.export import atif
from deepagents_rl.export.predictions import predictions
from deepagents_rl.export.sft import chat_rows
from deepagents_rl.records import Episode
from deepagents_rl.runs.evaluations import EpisodeSource
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.reading import read_episodes
from deepagents_rl.runs.run import RunFacts
from deepagents_rl.textfiles import write_atomically


def write_predictions(source: EpisodeSource, split: str | None, out: Path) -> int:
    """Each `write_` function gives the number of records that it wrote."""
    _check_target(source, out)
    name = RunFacts.read(source.folder).name
    if not (rows := list(predictions(source, split, f"deepagents-rl__{name}"))):
        raise DarlError(f"{source.file}: every episode of that evaluation was a fault, so there is no patch to export.")
    return _write_records(out, [json.dumps(row) for row in rows])


def write_sft(source: EpisodeSource, split: str | None, out: Path) -> int:
    _check_target(source, out)
    split = split or "train"
    if not (lines := [_as_utf8(row) for row in chat_rows(episode for _, episode in _chosen(source, split))]):
        raise DarlError(
            f"{source.file}: no episode of the {split} split resolved its task, so there is nothing to learn from. "
            "Train for longer or on easier tasks, or name another --split."
        )
    return _write_records(out, lines)


def write_atif(source: EpisodeSource, split: str | None, out: Path) -> int:
    if out.is_file():
        raise InputError(f"--out {out} is a file, and this format is a folder with one file an episode.")
    facts, count = RunFacts.read(source.folder), 0
    for position, episode in _chosen(source, split):
        out.mkdir(parents=True, exist_ok=True)
        text = _as_utf8(atif.trajectory(episode, position, facts.name, facts.model))
        (out / atif.file_name(episode, position)).write_text(text, encoding="utf-8")
        count += 1
    if not count:
        raise InputError(f"{source.file}: has no episode of that split and step. Leave out --split or @STEP.")
    return count


def _chosen(source: EpisodeSource, split: str | None) -> Iterator[tuple[int, Episode]]:
    for position, episode in enumerate(read_episodes(source.file)):
        if (split is None or episode.split in (split, None)) and source.step in (None, episode.step):
            yield position, episode


def _check_target(source: EpisodeSource, out: Path) -> None:
    if out.suffix not in (".jsonl", ".json") or out.is_dir():
        raise InputError(f"--out {out}: this format is one file, whose name ends in .jsonl or .json.")
    layout = RunLayout(source.folder)
    kept = (source.file, layout.episodes, layout.events, layout.failed_answers, layout.manifest, layout.resolved_model)
    if out.resolve() in [path.resolve() for path in kept]:
        raise InputError(f"--out {out}: that is one of the run's own files. Choose another name.")


def _as_utf8(record: dict[str, Any]) -> str:
    """Undecodable bytes become `?`: Arrow and pydantic refuse the lone surrogates that stand for them."""
    return json.dumps(json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace")))


def _write_records(out: Path, lines: list[str]) -> int:
    write_atomically(out, "[" + ",\n".join(lines) + "]\n" if out.suffix == ".json" else "\n".join(lines) + "\n")
    return len(lines)
