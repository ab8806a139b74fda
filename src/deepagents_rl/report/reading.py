"""Reading episodes and events: ours, whose last line a kill may have cut, and those that other programs wrote."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Stop
from deepagents_rl.textfiles import read_json_rows
from deepagents_rl.tracking.events import Event

logger = logging.getLogger(__name__)

Row = dict[str, Any]


def read_episodes(path: Path) -> Iterator[Episode]:
    """The episodes of a file, streamed where it is JSON Lines."""
    for where, row in read_rows(path):
        yield episode_from_row(row, where)


def read_events(path: Path) -> Iterator[Event]:
    """The events of a file. Kinds that a later version added are passed over."""
    adapter: TypeAdapter[Event] = TypeAdapter(Event)
    kinds = [event.model_fields["kind"].default for event in get_args(get_args(Event)[0])]
    for where, row in read_rows(path):
        if "kind" in row and row["kind"] not in kinds:
            continue
        try:
            yield adapter.validate_python(row)
        except ValidationError as error:
            raise _invalid(where, "an event", error) from error


def episode_from_row(row: Row, where: str) -> Episode:
    """A null is read as a field left out. Either mark of a fault, the stop or a null reward, makes one."""
    fault = row.get("stop") == Stop.FAULT or row.get("reward", 0) is None
    fields = {"env": "", "stop": Stop.FINISHED} | _without_nulls(row)
    if fault:
        fields |= {"stop": Stop.FAULT, "reward": None, "resolved": False}
    if isinstance(turns := fields.get("turns"), list):
        fields["turns"] = [{"text": ""} | _without_nulls(turn) if isinstance(turn, dict) else turn for turn in turns]
    try:
        episode = Episode.model_validate(fields)
    except ValidationError as error:
        raise _invalid(where, "an episode", error) from error
    if "resolved" not in fields:
        raise InputError(f"{where}, field resolved: missing. Give true or false.")
    if episode.reward is not None and not math.isfinite(episode.reward):
        raise InputError(f"{where}, field reward: {episode.reward} is no score. Write null for an episode with none.")
    return episode


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each object with its place. Plain JSON Lines are streamed, since a run's episodes can fill gigabytes."""
    done = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                if (row := parse_line(line)) is not None:
                    done += 1
                    yield f"{path}, line {number}", row
                elif _is_cut(line):
                    logger.warning("%s, line %d is cut short, and is left out.", path, number)
                    return
                else:
                    break
            else:
                return
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    # Some other layout or encoding, or a mistake: the general reader reads it, or says what is wrong.
    for index, placed in enumerate(read_json_rows(path)):
        if index >= done:
            yield placed


def parse_line(line: bytes) -> Row | None:
    """The object on a line of UTF-8, or None if the line is anything else."""
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _is_cut(line: bytes) -> bool:
    """Whether this is the start of a record that its writer never ended. A power cut can leave zeros instead."""
    text = line.rstrip(b"\0")
    if line.endswith(b"\n") or b"\r" in text or b"\0" in text or text[:1] not in (b"{", b""):
        return False
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _without_nulls(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}


def _invalid(where: str, what: str, error: ValidationError) -> InputError:
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"])) or "kind"
    return InputError(f"{where}, field {field}: {problem['msg']}. Each record of this file must be {what}.")
