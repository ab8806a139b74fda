"""Settings for what the model sees and what it earns."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, NonPositiveFloat, PositiveInt, model_validator

from deepagents_rl.config.section import Section
from deepagents_rl.config.templates import AgentTemplates, PromptTemplates, ShellTemplates


class SearchReplaceConfig(Section):
    """`[env.search_replace]`: the answer's format, and the columns that a row is read from."""

    require_think: bool = True
    """An answer without `<think>…</think>` before its blocks is a bad format."""
    example_until: float = Field(default=0.2, ge=0, le=1)
    """The worked example leaves the prompt once format accuracy in training reaches this."""
    train_on_cutoffs: bool = True
    """An answer cut off by length is a bad format. False also leaves it out of the loss."""
    functions_only: bool = False
    """Of a Python file, show only the functions that the fix changes, without their docstrings."""
    run_tests: bool = False
    """Also grade the edit with the hidden tests."""
    issue_column: str = "problem_statement"
    """The column that holds the issue."""
    files_column: str = "text"
    """The column that holds `[start of path]` listings. A row that has them needs no checkout."""
    patch_column: str = "patch"
    """The column that holds the reference fix."""


class DebuggerWeights(Section):
    """`[env.debugger.weights]`: what each part of the debugger's reward is worth."""

    format: NonNegativeFloat = 0.10
    """Weight of writing all five fields."""
    hypothesis: NonNegativeFloat = 0.20
    """Weight of a specific hypothesis, held with fitting confidence."""
    localization: NonNegativeFloat = 0.15
    """Weight of finding the function and the line."""
    fix: NonNegativeFloat = 0.35
    """Weight of the hidden tests."""
    likeness: NonNegativeFloat = 0.10
    """Weight of similarity to the reference fix."""
    efficiency: NonNegativeFloat = 0.10
    """Weight of passing the tests in few turns."""


class DebuggerConfig(Section):
    """`[env.debugger]`: when harder tasks join training, and the reward's weights."""

    tier_steps: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (0, 150, 350)
    """The steps at which tiers 1, 2 and 3 join training. A task without a `tier` is always in."""
    weights: DebuggerWeights = DebuggerWeights()

    @model_validator(mode="after")
    def _starts_with_a_tier(self) -> Self:
        if min(self.tier_steps) > 0:
            raise ValueError("one of tier_steps must be 0, or training has no task to start with")
        return self


class PivotConfig(Section):
    """`[env.pivot]`: how much of a recorded set is used."""

    max_rows: PositiveInt = 2000
    """Rows to take from each task set. The rest of the stream is not read."""


class LocalizeConfig(PromptTemplates):
    """`[env.localize]`: the wording of the prompt, and how exactly an answer must place the bug."""

    require_functions: bool = False
    """Ask for `path::function`. Otherwise classes and functions count only in an answer that names some."""
    candidates: NonNegativeInt = 0
    """List this many of BM25's best files, with clues, after the issue. With `env.max_turns = 1` there are no tools."""


class EnvConfig(Section):
    """`[env]`: which environment is played, and the limits of an episode."""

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
    """Tokens in the model's context, prompt included. The model's own context length also caps it."""
    evict: bool = True
    """When the context is full, older results give way. False ends the episode there, and is the default of `serve`."""
    max_repeats: NonNegativeInt = 5
    """End an episode that repeats a turn this many times in a row, with the same result. 0 never does."""
    last_turn_notice: str = "[Your next turn is your last.]"
    """Added to the result before the last turn. Empty adds nothing."""
    worked_example: bool = True
    """Show a short worked example before the task. Small models need one to write valid calls."""
    force_first_tool: bool = False
    """Open each episode with an inserted `ls`, which is masked from the loss and earns nothing."""
    agent: AgentTemplates = AgentTemplates()
    shell: ShellTemplates = ShellTemplates()
    localize: LocalizeConfig = LocalizeConfig()
    search_replace: SearchReplaceConfig = SearchReplaceConfig()
    debugger: DebuggerConfig = DebuggerConfig()
    pivot: PivotConfig = PivotConfig()
    options: dict[str, Any] = {}
    """Free-form settings for your own environment."""

    @property
    def only_chooses(self) -> bool:
        """Whether a model in `localize` has the candidates, and no turn to spend on a search of its own."""
        return bool(self.localize.candidates) and self.max_turns == 1


class RewardConfig(Section):
    """`[reward]`: how an episode is scored."""

    preset: Literal["task", "shaped"] = "task"
    """`task` pays only for evidence tied to the task. `shaped` also pays for activity, so junk can earn 0.70."""
    function: str | None = None
    """Your own reward as `module:name`: a function of the task and the scored episode."""
    format_penalty: NonPositiveFloat = 0.0
    """The reward of an answer whose format cannot be read: 0 or less, or junk would beat an honest try."""
