"""Environments: what the model sees, how its text is parsed, and what it earns."""

from deepagents_rl.envs.base import Environment, Outcome, Prompt, Score, Session, Step
from deepagents_rl.envs.registry import make_env

__all__ = ["Environment", "Outcome", "Prompt", "Score", "Session", "Step", "make_env"]
