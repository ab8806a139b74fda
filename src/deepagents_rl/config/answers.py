"""Settings of the environments that score a written answer."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from deepagents_rl.config.section import Section


class SearchReplaceConfig(Section):
    require_think: bool = True
    """An answer without `<think>…</think>` before its blocks is a bad format."""
    example_until: float = Field(default=0.2, ge=0, le=1)
    """The worked example leaves the prompt once format accuracy in training reaches this."""
    train_on_cutoffs: bool = True
    """An answer cut off by length is a bad format. False also leaves it out of the loss."""
    run_tests: bool = False
    """Also grade the edit with the hidden tests."""
    issue_column: str = "problem_statement"
    """The column that holds the issue."""
    files_column: str = "text"
    """The column that holds `[start of path]` listings. A row that has them needs no checkout."""
    patch_column: str = "patch"
    """The column that holds the reference fix."""


class DebuggerWeights(Section):
    format: NonNegativeFloat = 0.10
    """Weight of writing all five fields."""
    hypothesis: NonNegativeFloat = 0.20
    """Weight of a specific hypothesis, held with fitting confidence."""
    localization: NonNegativeFloat = 0.15
    """Weight of finding the function and the line."""
    fix: NonNegativeFloat = 0.35
    """Weight of the hidden tests."""
    likeness: NonNegativeFloat = 0.10
    """Weight of likeness to the reference fix."""
    efficiency: NonNegativeFloat = 0.10
    """Weight of passing the tests in few turns."""


class DebuggerConfig(Section):
    tier_steps: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (0, 150, 350)
    """The steps at which tiers 1, 2 and 3 join training. A task without a `tier` is always in."""
    weights: DebuggerWeights = DebuggerWeights()

    @model_validator(mode="after")
    def _starts_with_a_tier(self) -> Self:
        if min(self.tier_steps) > 0:
            raise ValueError("one of tier_steps must be 0, or training has no task to start with")
        return self


class PivotConfig(Section):
    max_rows: PositiveInt = 2000
    """Rows to take from each task set. The rest of the stream is not read."""
