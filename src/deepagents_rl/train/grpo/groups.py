"""Which episodes of a group count, and whether the group can teach anything."""

from collections.abc import Sequence
from typing import NamedTuple

from deepagents_rl.agent.loop import Attempt
from deepagents_rl.records import Episode, Tokens

_SAME = 1e-6


class Sample(NamedTuple):
    """An episode as the loss sees it. Both are None if it is left out."""

    tokens: Tokens | None
    reward: float | None

    @classmethod
    def of(cls, attempt: Attempt, episode: Episode) -> "Sample":
        counts = attempt.tokens and attempt.outcome and attempt.outcome.trainable and episode.reward is not None
        return cls(attempt.tokens, episode.reward) if counts else cls(None, None)


def rewards(group: Sequence[Sample]) -> list[float]:
    return [sample.reward for sample in group if sample.reward is not None]


def scored(group: Sequence[Sample]) -> Sequence[Sample]:
    """The group, or nothing but gaps if it has fewer than two scores to compare."""
    return group if len(rewards(group)) >= 2 else [Sample(None, None)] * len(group)


def has_signal(group: Sequence[Sample]) -> bool:
    found = rewards(group)
    return len(found) >= 2 and max(found) - min(found) > _SAME


def is_flat(group: Sequence[Sample]) -> bool:
    return len(rewards(group)) >= 2 and not has_signal(group)
