"""The only code that reads, writes and applies patches."""

from deepagents_rl.tasks.patches.parsing import parse_patch

__all__ = ["parse_patch"]
