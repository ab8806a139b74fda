"""An episode without its text: all that the statistics, diagnoses and filters need, in little memory."""

from dataclasses import dataclass
from typing import Self

from deepagents_rl.records import Episode, Split, Stop, Turn


@dataclass(frozen=True, slots=True)
class EpisodeRow:
    """One episode's figures and flags, for the report and for comparisons."""

    position: int
    """Among the episodes of its file, from 0."""
    instance_id: str
    env: str
    split: Split | None
    step: int | None
    group: int
    sample: int
    stop: Stop
    reward: float | None
    resolved: bool
    turns: int
    tokens: int
    cut_off: bool
    malformed: bool
    tampered: bool
    error: str | None
    preset: str | None = None
    """The `reward.preset` that the reward's parts show, in the environments that have one. Under a
    `reward.function` it is `none`."""

    @classmethod
    def of(cls, episode: Episode, position: int) -> Self:
        turns = [turn for turn in episode.turns if not turn.forced]
        return cls(
            position=position,
            instance_id=episode.instance_id,
            env=episode.env,
            split=episode.split,
            step=episode.step,
            group=episode.group,
            sample=episode.sample,
            stop=episode.stop,
            reward=episode.reward,
            resolved=episode.resolved,
            turns=len(turns),
            tokens=sum(turn.output_tokens for turn in turns),
            cut_off=any(turn.cut_off for turn in turns),
            malformed=_malformed(episode, turns),
            tampered=bool(episode.verdict and episode.verdict.tampering),
            error=episode.error,
            preset=_preset(episode),
        )


def _preset(episode: Episode) -> str | None:
    if episode.env not in ("agent", "shell") or not episode.reward_parts:
        return None
    parts = episode.reward_parts
    return "shaped" if "clamp" in parts else "task" if "likeness" in parts else "none"


def _malformed(episode: Episode, turns: list[Turn]) -> bool:
    """Whether the model wrote something that could not be used, for a reason other than its length."""
    if episode.reward is None or not turns:
        return False
    if episode.failure:
        return not turns[-1].cut_off
    if episode.env not in ("agent", "localize", "shell"):
        return False
    whole = [turn for turn in turns if not turn.cut_off]
    unread = any(turn.observation and len(turn.calls) < max(1, len(turn.replies)) for turn in whole)
    only_talked = episode.env != "localize" and len(whole) == len(turns) and not any(turn.calls for turn in turns)
    return unread or only_talked
