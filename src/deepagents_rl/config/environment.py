"""Settings for what the model sees and what it earns."""

from typing import Any, Literal

from pydantic import NonPositiveFloat, PositiveInt

from deepagents_rl.config.answers import DebuggerConfig, PivotConfig, SearchReplaceConfig
from deepagents_rl.config.section import Section


class LocalizeConfig(Section):
    require_functions: bool = False
    """Ask for `path::function`. Otherwise functions count only in an answer that names some."""


class EnvConfig(Section):
    name: str = "agent"
    """A built-in environment, or your own as `module:name`."""
    max_turns: PositiveInt = 8
    """Model turns in one episode."""
    max_turn_tokens: PositiveInt = 384
    """Tokens in one model turn. Reaching it ends only that turn."""
    max_prompt_tokens: PositiveInt = 2048
    """Tokens in the opening prompt. A longer issue is cut, with a marker."""
    max_observation_tokens: PositiveInt = 2048
    """Tokens that one turn's observation may add."""
    max_observation_chars: PositiveInt = 8000
    """Characters in one tool result."""
    max_episode_tokens: PositiveInt = 6144
    """Tokens in a whole episode, prompt included. The model's context length also caps it."""
    worked_example: bool = True
    """Show a short worked example before the task. Small models need one to write valid calls."""
    force_first_tool: bool = False
    """Open each episode with an inserted `ls`, which is masked from the loss and earns nothing."""
    localize: LocalizeConfig = LocalizeConfig()
    search_replace: SearchReplaceConfig = SearchReplaceConfig()
    debugger: DebuggerConfig = DebuggerConfig()
    pivot: PivotConfig = PivotConfig()
    options: dict[str, Any] = {}
    """Free-form settings for your own environment."""


class RewardConfig(Section):
    preset: Literal["task", "shaped"] = "task"
    """`task` pays only for evidence tied to the task. `shaped` also pays for activity, so junk can earn 0.70."""
    function: str | None = None
    """Your own reward as `module:name`: a function of the task and the scored episode."""
    format_penalty: NonPositiveFloat = 0.0
    """The reward of an answer whose format cannot be read: 0 or less, or junk would beat an honest try."""
