"""One turn: the model sees the files, thinks, and answers with SEARCH/REPLACE blocks."""

from deepagents_rl.envs.search_replace.environment import SearchReplaceEnv

__all__ = ["SearchReplaceEnv"]
