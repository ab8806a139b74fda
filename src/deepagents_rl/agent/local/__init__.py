"""A model in this process: loading it, and decoding batches of episodes with a shared cache."""

from deepagents_rl.agent.local.hardware import find_hardware
from deepagents_rl.agent.local.loading import load_model
from deepagents_rl.agent.local.locating import DEFAULT_MODELS, locate
from deepagents_rl.agent.local.memory import describe, plan_memory
from deepagents_rl.agent.local.policy import LocalPolicy
from deepagents_rl.config import Config, with_values


def open_local_policy(config: Config, adapter: str | None = None, token: str | None = None) -> LocalPolicy:
    """A policy for `adapter` (a folder or `owner/name@revision`, which names its own base), or for `model.id`."""
    hardware = find_hardware()
    config = hardware.settle(with_values(config, {"model.id": adapter}) if adapter else config)
    return LocalPolicy(load_model(config, hardware, token))


def describe_plan(config: Config, token: str | None = None) -> list[str]:
    """What a run would use of this machine, from the model's config alone."""
    hardware = find_hardware()
    config = hardware.settle(config)
    found = locate(config.model.id or DEFAULT_MODELS[0], token)
    return describe(plan_memory(found.config, config, hardware), hardware)
