"""Streaming pivot rows into tasks, with whole problems held out."""

import hashlib
import logging
from collections.abc import Iterator
from itertools import islice

from deepagents_rl.cache import digest
from deepagents_rl.config import Config
from deepagents_rl.envs.pivot.fitting import fit
from deepagents_rl.envs.pivot.rows import Pivot, read_pivot
from deepagents_rl.envs.prompts.excerpts import prompt_budget
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import iter_rows, task_from_row
from deepagents_rl.tasks.loading import HUB_PREFIX, RECORDED_FROM

log = logging.getLogger(__name__)

HELD_OUT = ":heldout"
"""As a spec's split, one problem in ten of a set that has no held-out split of its own."""


def load_pivots(spec: str, config: Config, limit: int | None) -> list[Task]:
    """Each row is cut to the prompt budget as it arrives, so memory grows with the limit and not with the set."""
    limit = min(limit or config.env.pivot.max_rows, config.env.pivot.max_rows)
    tasks: dict[str, Task] = {}
    contents: set[str] = set()
    repeats = 0
    for task, pivot in _side(spec, config):
        content = digest(pivot.to_json())
        if content in contents:
            repeats += 1
            continue
        contents.add(content)
        name = task.instance_id
        name = f"{name}-{content[:10]}" if name in tasks or name == "pivot" else name
        fitted = fit(pivot, prompt_budget(config.env))
        issue = next((message.content for message in fitted.messages if message.role == "user"), "")
        extra = {"pivot": fitted.model_dump(), RECORDED_FROM: pivot.problem}
        tasks[name] = task.replace(instance_id=name, problem_statement=issue, extra=extra)
        if len(tasks) == limit:
            break
    if len(tasks) == config.env.pivot.max_rows:
        log.warning("%s: env.pivot.max_rows is %d, so any later rows are not used.", spec, len(tasks))
    if repeats:
        log.info("%s: %d row(s) repeat an earlier one exactly, and count once.", spec, repeats)
    if not tasks:
        raise InputError(f"{spec}: too few problems to hold out a tenth of them. Give the rows a 'split' column.")
    return list(tasks.values())


def pivot_of(task: Task) -> Pivot:
    if "pivot" not in task.extra:
        raise InputError(f"{task.instance_id}: not a pivot row. Load the tasks with the pivot environment.")
    return Pivot.model_validate(task.extra["pivot"])


def _side(spec: str, config: Config) -> Iterator[tuple[Task, Pivot]]:
    """The rows on this spec's side of the held-out tenth, or all of them if the run holds out no such tenth."""
    wants_held_out = spec.endswith(HELD_OUT)
    others = (other for other in (config.tasks.eval, config.tasks.test) if other and other.endswith(HELD_OUT))
    divided = wants_held_out or any(_source(other) == _source(spec) for other in others)
    trajectories: set[tuple[str, ...]] = set()
    # Held-out trajectories are rare, so looking for `max_rows` of them would read a whole large set.
    rows = islice(iter_rows(_source(spec)), 10 * config.env.pivot.max_rows) if wants_held_out else iter_rows(spec)
    for where, row in rows:
        pivot = read_pivot(row, where)
        if divided and _is_held_out(pivot) != wants_held_out:
            continue
        if wants_held_out:  # rows of one trajectory share most of their prompt, and would not be independent tasks
            if pivot.sources in trajectories:
                continue
            trajectories.add(pivot.sources)
        name = row.get("instance_id") or row.get("uuid") or "pivot"
        yield task_from_row({"instance_id": name, "split": row.get("split")}, where), pivot


def _source(spec: str) -> str:
    name = spec.removesuffix(HELD_OUT)
    return f"{name}:train" if name.startswith(HUB_PREFIX) and name.count(":") == 1 else name


def _is_held_out(pivot: Pivot) -> bool:
    # The hash is part of the format: another would move rows across the split between releases.
    return int(hashlib.sha256(pivot.sources[0].encode(errors="replace")).hexdigest(), 16) % 10 == 0
