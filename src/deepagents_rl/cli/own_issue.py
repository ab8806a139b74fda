"""What `darl solve` and `darl locate` share: their arguments, their model, and showing what it writes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from deepagents_rl.errors import require_extra

if TYPE_CHECKING:
    from deepagents_rl.agent.policy import Policy
    from deepagents_rl.config import Config
    from deepagents_rl.records import Turn
    from deepagents_rl.secrets import Secrets

Repo = Annotated[str, typer.Argument(metavar="REPO", help="A folder, as it is now; or a git URL or owner/name.")]
Issue = Annotated[str, typer.Argument(metavar="ISSUE", help="What is wrong. `-` reads it from stdin.")]

_SERVER_LIMITS = {
    "env.max_turns": 30,
    "env.max_turn_tokens": 4096,
    "env.max_prompt_tokens": 8192,
    "env.max_episode_tokens": 65536,
}
"""The config's own defaults are what a T4 can train on."""
_SHOWN_LINES = 12


def read_issue(issue: str) -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="replace") if issue == "-" else issue


def chosen_model(
    config: Config, secrets: Secrets, adapter: str | None, base_url: str | None
) -> tuple[Config, Callable[[], Policy]]:
    """The config with the limits that suit the model, and a function that loads it."""
    from deepagents_rl.agent.policies.api import ApiPolicy
    from deepagents_rl.config import with_values

    if base_url:
        served = ApiPolicy(base_url, config.model.id or "", secrets.get("OPENAI_API_KEY"))
        return with_values(config, _SERVER_LIMITS, overwrite=False), lambda: served
    require_extra("train", "torch", "transformers", "peft")
    from deepagents_rl.agent.policies.local import open_local_policy
    from deepagents_rl.model.hardware import find_hardware

    config = find_hardware().settle(config)  # the limits that training has here
    return config, partial(open_local_policy, config, adapter, secrets.get("HF_TOKEN"))


def describe_turn(turn: Turn, label: str) -> str:
    observed = turn.observation.splitlines()
    if len(observed) > _SHOWN_LINES:
        observed[_SHOWN_LINES:] = [f"({len(observed) - _SHOWN_LINES} more lines)"]
    lines = [*turn.text.strip().splitlines(), *(f"  | {line}" for line in observed)]
    return "\n".join(label + line for line in lines)


def say(text: str) -> None:
    sys.stderr.write(f"{harmless(text)}\n")  # one write, as tries report from several threads


def harmless(text: str) -> str:
    """With its control characters spelt out, so that the model cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
