"""Saved states on disk. A folder gets its name only once it is whole, so a half-written one is never loaded."""

import json
import os
import pickle
import shutil
from bisect import bisect_left
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from deepagents_rl.config.trained import ENV_FILE
from deepagents_rl.errors import DarlError
from deepagents_rl.model.load import LocalModel
from deepagents_rl.runs.layout import ADAPTER_FILES, RunLayout
from deepagents_rl.train.state import RunState

KEEP = 3
_STATE, _OPTIMIZER = "state.json", "optimizer.pt"


def save(folder: Path, local: LocalModel, optimizer: torch.optim.Optimizer, state: RunState, env: str) -> None:
    """`env` is the text of the adapter's `env.toml`."""
    draft = folder.with_name(".saving")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        local.save_adapter(draft)
        (draft / ENV_FILE).write_text(env, encoding="utf-8")
        torch.save(optimizer.state_dict(), draft / _OPTIMIZER)
        (draft / _STATE).write_text(state.to_json(), encoding="utf-8")
        for path in draft.iterdir():
            _sync(path)
        _discard(folder)
        draft.rename(folder)
        _sync(folder.parent)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise DarlError(f"{folder} could not be saved: {error}. Free some disk space, then use --resume.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def read_state(folder: Path) -> RunState:
    try:
        content = json.loads((folder / _STATE).read_text(encoding="utf-8"))
        if content["format_version"] > 2:
            raise DarlError(f"{folder} was saved by a newer deepagents-rl. Upgrade to resume it.")
        return RunState.model_validate(_from_version_1(content) if content["format_version"] == 1 else content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from error


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept most of a waiting attempt's fields in an unscored `episode`."""
    if pending := state.get("pending"):
        pending["attempts"] = [attempt.pop("episode") | attempt for attempt in pending["attempts"]]
    return state | {"format_version": 2}


def read_weights(folder: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The adapter's weights and the optimiser's state."""
    try:
        return load_file(folder / ADAPTER_FILES[1]), torch.load(folder / _OPTIMIZER, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise _damaged(folder, error) from error


def publish_adapter(layout: RunLayout) -> None:
    """Make `adapter/` the latest checkpoint's."""
    if steps := layout.steps("checkpoint"):
        layout.adapter.mkdir(exist_ok=True)
        for path in layout.checkpoint(steps[-1]).iterdir():
            if path.name in (*ADAPTER_FILES, ENV_FILE):
                shutil.copy2(path, layout.root / ".adapter")  # an evaluation knows weights by their date
                (layout.root / ".adapter").replace(layout.adapter / path.name)


def prune(layout: RunLayout, state: RunState, also: Collection[int]) -> None:
    """Keep the last few checkpoints, the best under each set of rules, those in `also`, and a newer resume state."""
    steps = layout.steps("checkpoint")
    ranked = sorted(state.scores, key=lambda step: (state.scores[step], step))
    best = {bisect_left(state.score_breaks, step): step for step in ranked}.values()
    for step in steps[:-KEEP]:
        if step not in best and step not in also:
            _discard(layout.checkpoint(step))
    latest = layout.latest_state()
    for folder in layout.resume_states().values():
        if folder != latest:
            _discard(folder)


def _discard(folder: Path) -> None:
    if folder.exists():
        doomed = folder.with_name(".deleting")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damaged(folder: Path, error: Exception) -> DarlError:
    cause = str(error).partition("\n")[0]
    return DarlError(f"{folder} is damaged ({cause}). Move it away, and --resume goes on from the state before it.")
