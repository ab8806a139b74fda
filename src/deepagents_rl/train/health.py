"""Noticing that a run has stopped learning, and saying why."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from deepagents_rl.errors import DarlError
from deepagents_rl.records import Episode, Stop
from deepagents_rl.train.grpo.groups import Sample, has_signal
from deepagents_rl.train.state import Streaks

FLAT_STREAK = 5
FAULTY_STREAK = 3
NON_FINITE_STREAK = 5
SLOW_STEPS = 3
SLOW_GRADING = (
    "Grading is slower than rollouts, so the trainer waits for it. Give the grader more workers, set slow tasks "
    "aside with its --prefetch, or turn on train.overlap_grading."
)


def advance(
    streaks: Streaks, groups: Sequence[Sequence[Sample]], episodes: Sequence[Episode], non_finite: bool
) -> Streaks:
    faulty = all(episode.reward is None for episode in episodes)
    signal = any(map(has_signal, groups))
    return Streaks(
        faulty=streaks.faulty + 1 if faulty else 0,
        flat=0 if signal else streaks.flat + (not faulty),
        non_finite=streaks.non_finite + 1 if non_finite else 0 if signal else streaks.non_finite,
    )


def warnings(streaks: Streaks, episodes: Sequence[Episode], non_finite: bool, tasks: str) -> list[str]:
    """`tasks` names the set that is being trained on."""
    found = []
    if errors := [episode.error for episode in episodes if episode.reward is None]:
        found.append(f"{len(errors)} of {len(episodes)} episodes were faults, and are left out: {_commonest(episodes)}")
    if non_finite:
        found.append("The gradient was not finite, so the step was skipped.")
    rounds, rest = divmod(streaks.flat, FLAT_STREAK)
    if not streaks.faulty and not rest and rounds.bit_count() == 1:  # after 5, 10, 20, 40, ... steps
        cause = _why_flat([episode for episode in episodes if episode.reward is not None], tasks)
        found.append(f"No gradient for {streaks.flat} steps: all rewards in each group were equal. {cause}")
    return found


def grading_is_slow(seconds: Mapping[str, float], overlap: bool) -> bool:
    """With overlap, a rollout's worth of grading is already hidden, so any real wait is too much."""
    rollout = seconds["total"] - seconds["grading"] - seconds["backward"]
    return seconds["grading"] > (0.1 if overlap else 1.0) * rollout


def check(streaks: Streaks, episodes: Sequence[Episode]) -> None:
    """Stop a run that would only burn its hours."""
    if streaks.faulty >= FAULTY_STREAK:
        raise DarlError(f"Every episode of {streaks.faulty} steps in a row was a fault: {_commonest(episodes)}")
    if streaks.non_finite >= NON_FINITE_STREAK:
        raise DarlError(
            f"The gradient was not finite in {streaks.non_finite} steps in a row. Lower train.learning_rate, or set "
            "model.dtype to bfloat16 or float32."
        )


def _commonest(episodes: Sequence[Episode]) -> str:
    return Counter(str(episode.error) for episode in episodes if episode.reward is None).most_common(1)[0][0]


def _why_flat(episodes: Sequence[Episode], tasks: str) -> str:
    turns = [turn for episode in episodes for turn in episode.turns if not turn.forced]
    if all(episode.resolved for episode in episodes):
        return f"The model solves every task: give {tasks} harder ones."
    if fmean(episode.stop is Stop.MAX_TOKENS for episode in episodes) > 0.5 or not turns:
        return "Most episodes run out of tokens: raise env.max_episode_tokens."
    if fmean(turn.cut_off for turn in turns) > 0.5:
        return "Most turns are cut off: raise env.max_turn_tokens."
    if len({turn.text for turn in turns}) * 2 <= len(turns):
        return "The model repeats itself: raise train.temperature."
    if all(episode.failure or (episode.tools and not episode.n_tool_calls) for episode in episodes):
        return "The model cannot write the format: keep env.worked_example on, or warm-start it with sft.examples."
    return "The tasks are too hard: warm-start with sft.examples, or add easier stages."
