"""Settings for W&B and Langfuse."""

from pydantic import Field, NonNegativeInt

from deepagents_rl.config.section import Section


class WandbConfig(Section):
    enabled: bool | None = None
    """Log to W&B. Unset, it is on when `WANDB_API_KEY` is there."""
    project: str = Field(default="deepagents-rl-coding", pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project."""


class LangfuseConfig(Section):
    enabled: bool | None = None
    """Trace to Langfuse. Unset, it is on when its keys are there."""
    host: str = Field(default="https://cloud.langfuse.com", pattern=r"^https?://[^\s/]\S*$")
    """The Langfuse server."""
    train_traces: NonNegativeInt = 100
    """Training episodes traced in a whole run, spread evenly over its steps. Every evaluation is traced in full."""
