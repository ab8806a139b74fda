"""One turn: the model gives the next action of a recorded conversation. Nothing is executed."""

from deepagents_rl.envs.pivot.environment import PivotEnv

__all__ = ["PivotEnv"]
