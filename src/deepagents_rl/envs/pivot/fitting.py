"""Fitting a long recorded conversation to the prompt budget."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from deepagents_rl.envs.pivot.rows import Pivot
from deepagents_rl.envs.prompts.excerpts import prompt_bound, token_bound
from deepagents_rl.records import Message
from deepagents_rl.sandbox.shell import shorten

_TEMPLATE = 120
"""Tokens that a chat template spends on explaining how to call tools."""
_CALL = 20
_SHORTEST = 24
"""Tokens that a cut text keeps."""


def fit(pivot: Pivot, budget: int) -> Pivot:
    """The opening and as many of the latest turns as fit, each whole turn with its results."""
    tools = _fit_tools(pivot.tools, budget // 3)
    room = budget - _TEMPLATE - token_bound(json.dumps(tools))
    if sum(len(message.content) for message in pivot.messages) < 4 * room and _cost(pivot.messages) <= room:
        return pivot.replace(tools=tools)
    starts = [index for index, message in enumerate(pivot.messages) if message.role == "assistant"]
    bounds = [*starts, len(pivot.messages)]
    turns = [pivot.messages[start:stop] for start, stop in zip(starts, bounds[1:], strict=True)]
    shares = {"system": room // 8, "user": room // 3 if turns else room * 3 // 4}
    opening = [_shortened([message], shares.get(message.role, 0))[0] for message in pivot.messages[: bounds[0]]]
    left = room - _cost(opening) - token_bound(_gap(len(turns)))
    latest: list[list[Message]] = []
    for turn in reversed(turns):
        # The last result is what the next action answers, so it gets the most room.
        shorter = _shortened(turn, min(left, room // 4) if latest else left * 2 // 3)
        if (left := left - _cost(shorter)) < 0 and latest:
            break
        latest.append(shorter)
    if opening and len(latest) < len(turns):
        opening[-1] = opening[-1].replace(content=opening[-1].content + _gap(len(turns) - len(latest)))
    return pivot.replace(tools=tools, messages=(*opening, *(message for turn in reversed(latest) for message in turn)))


def _gap(turns: int) -> str:
    return f"\n\n[... {turns} earlier turns left out ...]"


def _cost(messages: Sequence[Message]) -> int:
    calls = (call for message in messages for call in message.calls)
    return prompt_bound(messages) + sum(_CALL + token_bound(json.dumps(call.arguments)) for call in calls)


def _shortened(messages: Sequence[Message], budget: int) -> list[Message]:
    """The messages with their longest texts, arguments included, cut to one length."""
    keep = max(budget, _SHORTEST) * 4
    while True:
        shorter = [_with_texts_cut(message, keep) for message in messages]
        if _cost(shorter) <= budget or keep <= _SHORTEST * 4:
            return shorter
        keep = keep * 4 // 5


def _with_texts_cut(message: Message, keep: int) -> Message:
    arguments = (_map_texts(call.arguments, lambda _, text: shorten(text, keep)) for call in message.calls)
    calls = tuple(call.replace(arguments=cut) for call, cut in zip(message.calls, arguments, strict=True))
    return message.replace(content=shorten(message.content, keep), calls=calls)


def _fit_tools(tools: tuple[dict[str, Any], ...], budget: int) -> tuple[dict[str, Any], ...]:
    """Descriptions shrink to a sentence, then to nothing. Every tool and parameter stays."""
    for length in (120, 0):
        if token_bound(json.dumps(tools)) > budget:
            tools = tuple(_described_in(length, tool) for tool in tools)
    return tools


def _described_in(length: int, tool: dict[str, Any]) -> dict[str, Any]:
    def brief(key: str, text: str) -> str:
        return text.strip().partition("\n")[0].partition(". ")[0][:length] if key == "description" else text

    return _map_texts(tool, brief)


def _map_texts(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _map_texts(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
