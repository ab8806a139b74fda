"""Settings: one validated model, read once at the edge."""

from deepagents_rl.config.loading import dump_config, load_config, with_values
from deepagents_rl.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "with_values"]
