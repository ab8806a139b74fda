"""Settings for the outside services: the Hub, Kaggle, W&B and Langfuse."""

import re

from pydantic import Field, NonNegativeInt, field_validator

from deepagents_rl.config.section import Section


class HubConfig(Section):
    """`[hub]`: where checkpoints are pushed."""

    repo_id: str | None = None
    """The Hub repository (`owner/name`) that gets checkpoints and resume state. Without it, nothing is pushed."""

    @field_validator("repo_id")
    @classmethod
    def _owner_and_name(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = re.sub(r"^(https?://)?(huggingface|hf)\.co/", "", value).strip("/")
        if not re.fullmatch(r"\w[\w.-]*/\w([\w.-]{0,94}\w)?", value, re.ASCII) or re.search(r"--|\.\.|\.git$", value):
            raise ValueError("write it as owner/name, such as ada/deepagents-rl")
        return value


class KaggleConfig(Section):
    """`[kaggle]`: the kernel that trains."""

    kernel: str = "deepagents-rl"
    """The Kaggle kernel, as `slug` or `owner/slug`. Runs that go on at the same time each need their own."""

    @field_validator("kernel")
    @classmethod
    def _slug(cls, value: str) -> str:
        if not re.fullmatch(r"([\w.-]+/)?(?=.{5,50}$)[a-z0-9]+(-[a-z0-9]+)*", value, re.ASCII):
            raise ValueError("write it as slug or owner/slug, with 5 to 50 small letters, digits and hyphens as slug")
        return value


class WandbConfig(Section):
    """`[wandb]`: logging metrics to Weights & Biases."""

    enabled: bool | None = None
    """Log to W&B. Unset, it is on when `WANDB_API_KEY` is there."""
    project: str = Field(default="deepagents-rl-coding", pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project."""


class LangfuseConfig(Section):
    """`[langfuse]`: sending episodes to Langfuse as traces."""

    enabled: bool | None = None
    """Trace to Langfuse. Unset, it is on when its keys are there."""
    host: str = Field(default="https://cloud.langfuse.com", pattern=r"^https?://[^\s/]\S*$")
    """The Langfuse server."""
    train_traces: NonNegativeInt = 100
    """Training episodes traced in a whole run, spread evenly over its steps. Every evaluation is traced in full."""
