"""Reading what the evaluations in a folder were played under."""

import json
import tomllib
from collections.abc import Iterable
from contextlib import suppress

from deepagents_rl.errors import InputError
from deepagents_rl.records import Split
from deepagents_rl.runs.conditions import Conditions, rules_in, sampling_rule
from deepagents_rl.runs.events import Evaluated, Event
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.textfiles import read_text


class StoredConditions:
    """A run keeps them in its events, and `darl eval` in its manifest. Release 0.1.0 kept only settings."""

    def __init__(self, layout: RunLayout, events: Iterable[Event] = ()) -> None:
        self._events = [event for event in events if isinstance(event, Evaluated)]
        self._others = manifest_conditions(layout) if layout.eval_manifest.exists() else first_conditions(layout)

    def of(self, split: Split | None, step: int | None, episodes: int) -> list[tuple[int, Conditions]]:
        """Each time that a step was evaluated, oldest first: how many of its `episodes` it gave, and under what."""
        events = (event for event in self._events if (event.split, event.step) == (split, step))
        found = [(event.episodes, event.conditions or self._others) for event in events]
        if found and sum(count for count, _ in found) == episodes:
            return found
        same = found and all(conditions == found[0][1] for _, conditions in found)
        return [(episodes, found[0][1] if same else self._others)]


def manifest_conditions(layout: RunLayout) -> Conditions:
    """Those of a `darl eval` folder."""
    try:
        manifest = json.loads(read_text(layout.eval_manifest))
        if "conditions" in manifest:
            return Conditions.model_validate(manifest["conditions"])
        return Conditions(
            model=manifest["subject"], rules=rules_in(manifest) | sampling_rule(*manifest["sampling"][:2])
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{layout.eval_manifest} is not an evaluation's manifest. Evaluate again.") from error


def first_conditions(layout: RunLayout) -> Conditions:
    """As much as a run's oldest config tells of the evaluations that have no record of their own."""
    with suppress(InputError, ValueError, KeyError, TypeError, AttributeError):  # any of a run's files may be missing
        settings = tomllib.loads(read_text([*layout.earlier_configs(), layout.config][0]))
        run_id = json.loads(read_text(layout.manifest))["run_id"]
        return Conditions(run_id=run_id, rules=rules_in(settings) | sampling_rule(0, 1) | {"release": "unrecorded"})
    return Conditions()
