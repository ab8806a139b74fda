"""Train a small open model into a better coding agent with GRPO."""

__version__ = "0.2.0"
