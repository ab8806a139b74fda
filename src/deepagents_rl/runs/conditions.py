"""What an evaluation was played under, and how much of its task set its score covers."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from deepagents_rl.records import Record

_ENVIRONMENT_TABLES = ("localize", "search_replace", "debugger", "pivot", "options")
_NOT_RULES = (
    *("env.search_replace.example_until", "env.search_replace.train_on_cutoffs", "env.debugger.tier_steps"),
    *("env.pivot.max_rows", "sandbox.tier", "env.name"),
)
"""They steer training, choose tasks or choose a mechanism. An environment counts by the name on its episodes."""


class Conditions(Record):
    """Stored with each evaluation, so that two scores are compared only if they measure the same thing.

    Whatever is empty is unknown, as in a file from another program or from release 0.1.0.
    """

    model: str = ""
    run_id: str | None = None
    """Set if the evaluation is a checkpoint's."""
    rules: dict[str, Any] = {}
    """By name: config keys such as `env.max_turns`, and facts such as `sampling` and `grading.version`."""
    tasks: dict[str, str] = {}
    """The id of each task that was to be played, with a digest of its content."""
    samples: int = 1
    """Tries at each task."""
    left_out: dict[str, int] = {}
    """The set's other tasks, counted by reason. A reason reads on from its count: 57 `cannot be graded here`."""

    def plan(self, name: str) -> str:
        """A sentence for the log, before anything is played."""
        asked = len(self.tasks) + sum(self.left_out.values())
        reasons = "; ".join(f"{count} {reason}" for reason, count in self.left_out.items())
        return f"{name}: playing {len(self.tasks)} of {asked} tasks" + (f" ({reasons})." if reasons else ".")


class Result(Protocol):
    """The part of an `Episode` that the statistics read."""

    @property
    def instance_id(self) -> str: ...
    @property
    def reward(self) -> float | None: ...
    @property
    def resolved(self) -> bool: ...


def rules_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a config's settings that can change a held-out score, by dotted key. `settings` may lack tables."""
    env = settings.get("env", {})
    name = env.get("name", "")
    own = ":" in name  # it may build on any built-in environment, and read its table
    rules = {f"env.{key}": value for key, value in env.items() if own or key not in _ENVIRONMENT_TABLES}
    for table in _ENVIRONMENT_TABLES[:-1]:
        rules.pop(f"env.{table}", None)
        if own or name == table:
            rules |= {f"env.{table}.{key}": value for key, value in env.get(table, {}).items()}
    if "reward" in settings:
        rules["reward.function"] = None  # TOML has no null
    for table in ("reward", "sandbox"):
        rules |= {f"{table}.{key}": value for key, value in settings.get(table, {}).items()}
    for table, key in (("grader", "timeout_s"), ("model", "quantize"), ("model", "dtype")):
        if key in settings.get(table, {}):
            rules[f"{table}.{key}"] = settings[table][key]
    return {key: value for key, value in rules.items() if key not in _NOT_RULES}


def sampling_rule(temperature: float, top_p: float) -> dict[str, str]:
    return {"sampling": f"temperature {temperature:g}, top_p {top_p:g}" if temperature else "greedy"}


def coverage(conditions: Conditions, results: Iterable[Result]) -> str:
    """Such as `on 243 of 300 tasks (57 cannot be graded here)`. It is empty if the score covers all that was asked."""
    results = list(results)
    played = Counter(result.instance_id for result in results)
    scored = {result.instance_id for result in results if result.reward is not None}
    planned = conditions.tasks.keys() | played.keys()
    counts = conditions.left_out | {"lost to faults": len(played) - len(scored)}
    reasons = [f"{count} {reason}" for reason, count in counts.items() if count]
    if unplayed := sum(max(conditions.samples - played[name], 0) for name in conditions.tasks):
        reasons.append(f"unfinished, with {unplayed} of {len(planned) * conditions.samples} episodes still to play")
    asked = len(planned) + sum(conditions.left_out.values())
    return f"on {len(scored)} of {asked} tasks ({'; '.join(reasons)})" if reasons else ""
