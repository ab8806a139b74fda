"""The two reward presets of the environments that work in a repository. A score's parts add up to its reward."""

from collections.abc import Mapping
from math import fsum

from deepagents_rl.envs.base import Outcome, Score
from deepagents_rl.records import Status, Verdict

WEIGHTS = {
    "tests": 0.20,
    "read_file": 0.05,
    "read_function": 0.03,
    "edit_file": 0.04,
    "edit_function": 0.06,
    "likeness": 0.12,
}
"""They add up to 0.5, so the best unresolved episode earns half of what any resolved one does."""
_FOR_EDITS = ("edit_file", "edit_function", "likeness")


def harmlessness(verdict: Verdict | None) -> float:
    """What is left of an edit's partial credit: half if it broke one test, a third for two, none if they crashed."""
    if verdict is None:
        return 1.0
    return 0.0 if verdict.crashed or verdict.status in (Status.TIMEOUT, Status.BAD_PATCH) else 1 / (1 + verdict.broken)


def task_reward(outcome: Outcome, verdict: Verdict | None) -> Score:
    """1 if resolved. Otherwise up to 0.5, from evidence that is tied to this task."""
    evidence = outcome.evidence | {"tests": (verdict and verdict.pass_frac) or 0.0}
    evidence |= {name: evidence.get(name, 0.0) * harmlessness(verdict) for name in _FOR_EDITS}
    parts = {name: weight * evidence.get(name, 0.0) for name, weight in WEIGHTS.items()}
    earned = fsum(parts.values())
    if verdict and verdict.resolved:
        return Score(reward=1.0, parts=parts | {"resolved": 1.0 - earned}, resolved=True)
    if verdict and verdict.tampering:
        # Cheating has to find the right place too, so without this it would earn as much as an honest try.
        return Score(reward=0.0, parts=parts | {"resolved": 0.0, "tampering": -earned})
    return _sum(parts | {"resolved": 0.0})


def shaped_reward(outcome: Outcome, verdict: Verdict | None) -> Score:
    """Dense shaping that pays for activity, so that junk can earn 0.70."""
    calls = outcome.evidence.get("calls", 0.0)
    parts = {
        "no_tool_call": 0.0 if calls else -0.15,
        "tool_calls": min(0.05 * calls, 0.25),
        "edit": 0.15 if outcome.evidence.get("edits") or outcome.patch else 0.0,
        "patch": 0.30 if outcome.patch else 0.0,
        "tests": (verdict and verdict.reward_total) or 0.0,
    }
    total = fsum(parts.values())
    score = _sum(parts | {"clamp": min(max(total, -0.2), 1.6) - total})
    return score.replace(resolved=bool(verdict and verdict.resolved))


PRESETS = {"task": task_reward, "shaped": shaped_reward}


def _sum(parts: Mapping[str, float]) -> Score:
    # Rounded, or two equal episodes could differ by float error, which GRPO would scale up into a full advantage.
    return Score(reward=round(fsum(parts.values()), 9), parts={name: round(v, 9) for name, v in parts.items()})
