"""From a name in the config to an environment or a reward function: a built-in one, or a user's `module:name`."""

import difflib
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
from deepagents_rl.envs.base import Environment, Score
from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Task
from deepagents_rl.sandbox import Sandbox

BUILT_IN = {
    "agent": "deepagents_rl.envs.agent:AgentEnv",
    "localize": "deepagents_rl.envs.localize:LocalizeEnv",
    "search_replace": "deepagents_rl.envs.search_replace.environment:SearchReplaceEnv",
    "debugger": "deepagents_rl.envs.debugger.environment:DebuggerEnv",
    "shell": "deepagents_rl.envs.shell:ShellEnv",
    "pivot": "deepagents_rl.envs.pivot.environment:PivotEnv",
}
RewardFunction = Callable[[Task, Episode], float | Score]


def make_env(config: Config, sandbox: Sandbox) -> Environment:
    """The environment that `env.name` names: a built-in one, or the user's own as `module:name`."""
    kind = env_class(config.env.name)
    own_reward(config)  # a misspelt name should fail now, not after the first rollout
    env = kind(config, sandbox)
    if "name" not in vars(kind) and "name" not in vars(env):
        env.name = config.env.name
    return env


def env_class(name: str) -> type[Environment]:
    if name not in BUILT_IN and ":" not in name:
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, BUILT_IN, n=1))
        raise InputError(
            f"env.name: there is no environment {name!r}.{hint} "
            f"Choose one of {', '.join(BUILT_IN)}, or give your own as module:name."
        )
    kind = load_plugin("env.name", BUILT_IN.get(name, name))
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise InputError(f"env.name: {name} is not a subclass of deepagents_rl.envs.Environment.")
    if inspect.isabstract(kind):
        raise InputError(f"env.name: {name} must define {' and '.join(sorted(kind.__abstractmethods__))}.")
    return kind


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
