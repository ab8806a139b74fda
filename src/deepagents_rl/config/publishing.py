"""Settings for the Hub and Kaggle."""

import re

from pydantic import field_validator

from deepagents_rl.config.section import Section


class HubConfig(Section):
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
    kernel: str = "deepagents-rl"
    """The Kaggle kernel, as `slug` or `owner/slug`. Runs that go on at the same time each need their own."""

    @field_validator("kernel")
    @classmethod
    def _slug(cls, value: str) -> str:
        if not re.fullmatch(r"([\w.-]+/)?(?=.{5,50}$)[a-z0-9]+(-[a-z0-9]+)*", value, re.ASCII):
            raise ValueError("write it as slug or owner/slug, with 5 to 50 small letters, digits and hyphens as slug")
        return value
