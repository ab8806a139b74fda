"""Settings for W&B and Langfuse."""

from deepagents_rl.config.section import Section


class WandbConfig(Section):
    enabled: bool | None = None
    """Log to W&B. Unset, it is on when `WANDB_API_KEY` is there."""
    project: str = "deepagents-rl-coding"
    """The W&B project."""


class LangfuseConfig(Section):
    enabled: bool | None = None
    """Trace to Langfuse. Unset, it is on when its keys are there."""
    host: str = "https://cloud.langfuse.com"
    """The Langfuse server."""
