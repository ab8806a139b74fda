"""A user's own environment or reward, named as `module:name`."""

import inspect
import math
import sys
import traceback
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from numbers import Real
from pathlib import Path
from typing import Any

from deepagents_rl.config import Config
from deepagents_rl.envs.base import Score
from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Task

RewardFunction = Callable[[Task, Episode], float | Score]


def load_plugin(key: str, spec: str) -> Any:
    """What `module:name` names, from the installed packages or the working directory. `key` is its config key."""
    module_name, _, name = spec.partition(":")
    if module_name.endswith(".py") or not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InputError(f"{key}: write {spec!r} as module:name, such as my_plugin:name for a file my_plugin.py.")
    if not module_name.startswith("deepagents_rl.") and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that a stray file there cannot replace a library
        invalidate_caches()
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{key}: cannot import {module_name} ({error}). Install what is missing, or put it in {Path.cwd()}."
        ) from error
    except SyntaxError as error:
        raise InputError(f"{key}: {error.filename}, line {error.lineno}: {error.msg}.") from error
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"{key}: importing {module_name} failed. {_describe(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{key}: {getattr(module, '__file__', None) or module_name} defines no {name}.")
    return getattr(module, name)


def own_reward(config: Config) -> RewardFunction | None:
    """The function that `reward.function` names, if it is set."""
    if (spec := config.reward.function) is None:
        return None
    function: RewardFunction = load_plugin("reward.function", spec)
    try:
        inspect.signature(function).bind("task", "episode")
    except (TypeError, ValueError) as error:
        raise InputError(f"reward.function: {spec} must be a function of (task, episode).") from error
    return function


def with_own_reward(config: Config, task: Task, episode: Episode) -> Episode:
    """A scored episode with the user's reward in place of the environment's. `resolved` stays as it is."""
    if (function := own_reward(config)) is None or episode.reward is None:
        return episode
    where = f"reward.function: {config.reward.function}, on {task.instance_id},"
    try:
        result = function(task, episode)
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"{where} failed. {_describe(error)}") from error
    reward = result.reward if isinstance(result, Score) else result
    if not isinstance(reward, Real) or not math.isfinite(reward):
        raise InputError(f"{where} returned {reward!r}. Return a finite number or a Score.")
    if isinstance(result, Score):
        return episode.replace(reward=reward, reward_parts=result.parts, metrics=episode.metrics | result.metrics)
    parts = episode.reward_parts | {"own": float(reward) - episode.reward}
    return episode.replace(reward=float(reward), reward_parts=parts)


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.filename}, line {frame.lineno}: {type(error).__name__}: {error}"
