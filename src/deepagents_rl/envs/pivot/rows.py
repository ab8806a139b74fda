"""Reading a row in the shape of OpenAI's Responses API, as NVIDIA's pivot datasets have them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from deepagents_rl.cache import digest
from deepagents_rl.errors import InputError
from deepagents_rl.records import Message, Record, ToolCall
from deepagents_rl.tasks.rows import json_safe
from deepagents_rl.tools.editing import encodable

_INPUT = "responses_create_params.input"


class Pivot(Record):
    """A conversation so far, and what came next: a call, several at once, or a message."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    expected: ToolCall | tuple[ToolCall, ...] | str
    sources: tuple[str, ...]
    """What it was recorded from, widest first: the problem, then the trajectory."""

    @property
    def expected_calls(self) -> tuple[ToolCall, ...]:
        if isinstance(self.expected, ToolCall):
            return (self.expected,)
        return () if isinstance(self.expected, str) else self.expected

    @property
    def problem(self) -> str | None:
        """The id of the task that it was recorded on, if the row names one."""
        kind, _, name = self.sources[0].partition(" ")
        return name if kind == "problem" else None


def read_pivot(row: Mapping[str, Any], where: str) -> Pivot:
    field = "responses_create_params"
    try:
        request = _object(row.get(field))
        field = _INPUT
        messages = _messages(request.get("input"))
        field = "responses_create_params.tools"
        tools = _tools(request.get("tools") or [])
        field = "expected_action"
        expected = _action(_object(row.get(field)))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}, field '{field}': {str(error)[:200]}. docs/answer-environments.md shows a pivot row."
        ) from error
    return Pivot(messages=messages, tools=tools, expected=expected, sources=_sources(row, messages))


def _sources(row: Mapping[str, Any], messages: tuple[Message, ...]) -> tuple[str, ...]:
    metadata, trajectory = row.get("metadata"), row.get("trajectory_id")
    with suppress(ValueError, RecursionError):
        metadata = _object(metadata)
    named = {
        "problem": metadata.get("instance_id") if isinstance(metadata, dict) else None,
        "trajectory": json_safe(trajectory) if isinstance(trajectory, float) else trajectory,  # NaN is no id
    }
    # The rows of one trajectory are prefixes of each other, so with no id they are known by how they open.
    opening = next(message.content for message in messages if message.role == "user")
    ids = tuple(f"{kind} {_id(value)}" for kind, value in named.items() if value not in (None, ""))
    return ids or (f"opening {digest(opening)[:12]}",)


def _id(value: Any) -> str:
    """pandas writes 7 as 7.0 in a column with a gap, and both must name one trajectory."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _object(value: Any) -> dict[str, Any]:
    """An object, which Parquet may hold as JSON text."""
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError("missing" if value is None else f"expected an object, found {type(value).__name__}")
    return _clean(json_safe(value))


def _clean(value: Any) -> Any:
    """Without the nulls that Parquet pads objects with, and without text that a tokenizer refuses."""
    if isinstance(value, dict):
        return {encodable(key): _clean(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_clean(item) for item in value]
    return encodable(value) if isinstance(value, str) else value


def _action(action: Mapping[str, Any]) -> ToolCall | tuple[ToolCall, ...] | str:
    kind = action.get("type", "function_call")
    if kind == "message" and (text := _text(action.get("content")).strip()):
        return text
    if kind == "function_call_batch" and isinstance(calls := action.get("calls"), list) and calls:
        return tuple(_call(_object(call)) for call in calls)
    if kind != "function_call":
        raise ValueError(
            f"its type is {kind!r}, and must be function_call, function_call_batch with a list of calls, "
            "or message with some content"
        )
    return _call(action)


def _call(action: Mapping[str, Any]) -> ToolCall:
    return ToolCall(name=_name(action), arguments=_object(action.get("arguments") or {}))


def _name(item: Mapping[str, Any]) -> str:
    if not isinstance(name := item.get("name"), str) or not name:
        raise ValueError("a function has no name")
    return name


def _tools(tools: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(tools, list):
        raise ValueError("expected a list")
    schemas = []
    for tool in map(_object, tools):
        # The others run on the provider's side.
        if tool.get("type", "function") == "function" or "function" in tool or {"name", "parameters"} <= tool.keys():
            function = _object(tool.get("function", tool))
            parameters = _object(function.get("parameters", {}))
            parameters["properties"] = _object(parameters.get("properties", {}))
            described = {"name": _name(function), "description": _text(function.get("description"))}
            schemas.append({"type": "function", "function": described | {"parameters": parameters}})
    return tuple(schemas)


def _messages(items: Any) -> tuple[Message, ...]:
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list):
        raise ValueError("expected a list of messages, calls and outputs")
    runs: list[list[Message]] = []
    for item in map(_object, items):
        if item.get("type") == "reasoning":
            continue
        message = _message(item, opening=all(run[0].role == "system" for run in runs[:2]))
        # Chat templates want the speakers to alternate, and a turn's words and calls in one message.
        if runs and runs[-1][0].role == message.role != "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    if not any(run[0].role == "user" for run in runs):
        raise ValueError("it has no user message")
    return tuple(
        Message(
            role=run[0].role,
            content="\n\n".join(message.content for message in run if message.content),
            calls=tuple(call for message in run for call in message.calls),
        )
        for run in runs
    )


def _message(item: Mapping[str, Any], *, opening: bool) -> Message:
    kind, role = item.get("type", "message"), item.get("role")
    if kind == "function_call":
        try:
            arguments = _object(item.get("arguments") or {})
        except ValueError:  # the recorded agent's own mistake, which its next observation is about
            arguments = {"unreadable": _text(item["arguments"])}
        return Message(role="assistant", content="", calls=(ToolCall(name=_name(item), arguments=arguments),))
    if kind == "function_call_output":
        return Message(role="tool", content=_text(item.get("output")))
    if kind != "message" or role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"cannot read an item of type {kind!r} with role {role!r}")
    if role in ("system", "developer"):
        role = "system" if opening else "user"
    return Message.model_validate({"role": role, "content": _text(item.get("content"))})


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return content if isinstance(content, str) else "" if content is None else json.dumps(content)
