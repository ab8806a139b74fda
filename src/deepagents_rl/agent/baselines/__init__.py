"""Methods that learn nothing. A model's score means little unless it beats them."""

from collections.abc import Sequence

from deepagents_rl.agent.baselines.blind import blind_answer, blind_turns
from deepagents_rl.agent.baselines.searching import bm25_turns, clues_turns
from deepagents_rl.agent.policies.scripted import ReactivePolicy
from deepagents_rl.envs.agent import AgentEnv
from deepagents_rl.envs.base import Environment
from deepagents_rl.envs.localize import LocalizeEnv
from deepagents_rl.envs.search_replace.environment import SearchReplaceEnv
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task


def baseline_policy(name: str, env: Environment) -> ReactivePolicy:
    if name == "bm25" and isinstance(env, LocalizeEnv):
        return ReactivePolicy(lambda job: bm25_turns(env, job.task))
    if name == "clues" and isinstance(env, LocalizeEnv) and env.config.env.localize.candidates:
        return ReactivePolicy(lambda job: clues_turns(env, job.task))
    if name == "blind" and isinstance(env, AgentEnv):
        return ReactivePolicy(lambda job: blind_turns(env, job.task))
    if name == "blind" and isinstance(env, SearchReplaceEnv):
        return ReactivePolicy(lambda job: blind_answer(env, job.task))
    raise InputError(
        f"The baseline {name} cannot play this {env.name} environment: bm25 is for localize, clues for localize with "
        "env.localize.candidates, and blind for agent, shell and search_replace. Choose another baseline or env.name."
    )


def fitting_baselines(env: Environment, tasks: Sequence[Task]) -> list[str]:
    """Those that a model should be held to on these tasks. Real issues that must be repaired have none."""
    if isinstance(env, LocalizeEnv):
        return ["bm25", "clues"] if env.config.env.localize.candidates else ["bm25"]
    return ["blind"] if isinstance(env, AgentEnv | SearchReplaceEnv) and all(task.setup_patch for task in tasks) else []
