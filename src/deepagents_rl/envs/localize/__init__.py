"""`localize`: the model names the files to change. It needs no tests and no grader."""

from deepagents_rl.envs.localize.environment import LocalizeEnv

__all__ = ["LocalizeEnv"]
