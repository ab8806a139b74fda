"""Secrets and settings that come from outside the config file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

SECRET_NAMES = ("HF_TOKEN", "WANDB_API_KEY", "LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY", "SWE_GRADER_TOKEN")


@dataclass(frozen=True)
class Secrets:
    values: Mapping[str, str] = field(default_factory=dict, repr=False)

    def get(self, name: str) -> str | None:
        return self.values.get(name) or None

    def redact(self, text: str) -> str:
        for name in SECRET_NAMES:
            if value := self.get(name):
                text = text.replace(value, f"<{name}>")
        return text


def load_secrets() -> Secrets:
    return Secrets({name: value.strip() for name, value in os.environ.items()})
