"""Each turn the model states an observation, a hypothesis, its confidence and an action."""

from deepagents_rl.envs.debugger.environment import DebuggerEnv

__all__ = ["DebuggerEnv"]
