"""How well an answer matches the recorded action."""

import json
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from rapidfuzz.distance import Indel

from deepagents_rl.envs.pivot.rows import Pivot
from deepagents_rl.records import ToolCall
from deepagents_rl.tools.parsing import MAX_CALLS, parse_tool_calls, without_thinking

_IGNORED = ("security_risk",)
"""The recorded agent's opinion of its own call, which changes nothing that the call does."""
_GAP = re.compile(r"(?<=\S)[ \t]++")
_TOKEN = re.compile(r"\w+|\n[ \t]*|\S")
_MOST_TOKENS = 20_000
"""Comparing takes time for the product of the lengths."""


class ActionMatch(NamedTuple):
    """How well an answer matches. `tool` and `arguments` are means over the expected calls, from 0 to 1."""

    tool: float = 0.0
    arguments: float = 0.0
    exact: bool = False


def match_answer(pivot: Pivot, text: str, *, cut_off: bool = False) -> ActionMatch | None:
    """None if the answer holds no action.

    Only as many of its calls count as were expected, so listing every tool does not pay. Their order does not matter.
    """
    functions = {tool["function"]["name"]: tool["function"] for tool in pivot.tools}
    recorded = [*(call for message in pivot.messages for call in message.calls), *pivot.expected_calls]
    names = [*functions, *(call.name for call in recorded)]
    # By name only: a recorded call does not always fit its own tool's schema.
    parsed = parse_tool_calls(text, [{"name": name} for name in names], cut_off=cut_off)
    if isinstance(pivot.expected, str) and not parsed.attempted:
        said = without_thinking(text).strip()
        similarity = _similarity(said, pivot.expected)
        return ActionMatch(1.0, similarity, similarity == 1) if said and not cut_off else None
    from scipy.optimize import linear_sum_assignment  # slow to import, and every command imports this module

    count = min(len(pivot.expected_calls), MAX_CALLS) or 1
    calls = [attempt.call for attempt in parsed.attempts[:count] if attempt.call]
    if not calls:
        return None
    matches = [[_match_call(call, wanted, functions) for wanted in pivot.expected_calls] for call in calls]
    best = linear_sum_assignment([[match.tool + match.arguments for match in row] for row in matches], maximize=True)
    paired = [matches[row][column] for row, column in zip(*best, strict=True)]
    tools, arguments = sum(match.tool for match in paired), sum(match.arguments for match in paired)
    return ActionMatch(tools / count, arguments / count, arguments == count)


def _match_call(call: ToolCall, expected: ToolCall, functions: Mapping[str, Any]) -> ActionMatch:
    if call.name != expected.name:
        return ActionMatch()
    schemas = functions[call.name]["parameters"]["properties"] if call.name in functions else {}
    given, wanted = (_effective(each.arguments, schemas) for each in (call, expected))
    scores = [_similarity(given[key], wanted[key]) if key in given and key in wanted else 0.0 for key in given | wanted]
    similarity = fmean(scores) if scores else 1.0
    return ActionMatch(1.0, similarity, similarity == 1)


def _effective(arguments: Mapping[str, Any], schemas: Mapping[str, Any]) -> dict[str, str]:
    """The arguments that make a difference, as text: some call formats cannot tell 10 from "10"."""
    defaults = {key: schema.get("default") for key, schema in schemas.items() if isinstance(schema, dict)}
    return {
        key: _as_text(value)
        for key, value in arguments.items()
        if key not in _IGNORED and value is not None and value != defaults.get(key)
    }


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)


def _similarity(given: str, wanted: str) -> float:
    """1 only for the same text. The width of a gap within a line does not count, and indentation does."""
    given, wanted = (_GAP.sub(" ", text.strip()) for text in (given, wanted))
    if given == wanted:
        return 1.0
    ours, theirs = _TOKEN.findall(given), _TOKEN.findall(wanted)
    return min(Indel.normalized_similarity(ours[:_MOST_TOKENS], theirs[:_MOST_TOKENS]), 0.99)
