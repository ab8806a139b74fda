"""From what a model wrote to a call that fits a tool's schema, or to the reason why it does not."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from deepagents_rl.records import ToolCall
from deepagents_rl.tools.parsing.literals import Unreadable, read_whole

_SYNONYMS = {
    "file_path": ("path", "file", "filename", "file_name", "filepath"),
    "path": ("file_path", "directory", "dir"),
    "pattern": ("query",),
    "content": ("contents", "text", "file_text"),
    "old_string": ("old_str", "old_text", "old"),
    "new_string": ("new_str", "new_text", "new"),
    "command": ("cmd",),
}
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_LONGEST_NAME = 40


class Draft(NamedTuple):
    """A call as it was written."""

    name: Any
    arguments: Any
    positional: Sequence[Any] = ()


class Request(NamedTuple):
    """One attempt at a call: what to run, if anything, and what to tell the model, if anything."""

    call: ToolCall | None
    problem: str = ""


class Signature(NamedTuple):
    parameters: Mapping[str, Any]
    required: Sequence[str]


def signatures(schemas: Sequence[Mapping[str, Any]]) -> dict[str, Signature]:
    functions = [schema.get("function", schema) for schema in schemas]
    shapes = {function["name"]: function.get("parameters") or {} for function in functions if "name" in function}
    return {name: Signature(s.get("properties") or {}, s.get("required") or ()) for name, s in shapes.items()}


def tool_named(name: Any, tools: Mapping[str, Signature]) -> str | None:
    """The tool that is meant, whatever the case and namespace."""
    if not isinstance(name, str):
        return None
    return next((known for known in (name, name.strip().rpartition(".")[2].lower()) if known in tools), None)


def check(draft: Draft, tools: Mapping[str, Signature]) -> Request:
    if (name := tool_named(draft.name, tools)) is None:
        cause = f"there is no tool {_brief(draft.name)}" if draft.name else 'the call has no "name"'
        return Request(None, f"Error: {cause}. The tools are {', '.join(tools)}.")
    parameters, required = tools[name]
    usage = f"{name}({', '.join(p if p in required else p + '?' for p in parameters)})"
    given = _as_object(draft.arguments)
    if given is None:
        return Request(None, f'Error: "arguments" must be a JSON object. Use {usage}.')
    if len(draft.positional) > len(parameters):
        return Request(None, f"Error: too many arguments. Use {usage}.")
    given = dict(zip(parameters, draft.positional, strict=False)) | given
    arguments = {}
    for parameter, schema in parameters.items():
        spellings = (parameter, *(other for other in _SYNONYMS.get(parameter, ()) if other not in parameters))
        value = given.pop(next((key for key in spellings if key in given), parameter), None)
        if value is None:
            continue
        kind = schema.get("type") if isinstance(schema, dict) else None
        if (value := _converted(value, kind)) is None:
            return Request(None, f"Error: {parameter} must be of type {kind}. Use {usage}.")
        arguments[parameter] = value
    if not parameters:  # a schema that lists nothing forbids nothing
        arguments, given = given, {}
    if missing := [parameter for parameter in required if parameter not in arguments]:
        return Request(None, f"Error: missing {' and '.join(missing)}. Use {usage}.")
    note = f"Note: {usage} has no argument {_brief(next(iter(given)))}, so it was ignored." if given else ""
    return Request(ToolCall(name=name, arguments=arguments), note)


def _as_object(arguments: Any) -> dict[str, Any] | None:
    with suppress(Unreadable):
        for _ in range(2):  # encoded once too often, or twice
            if isinstance(arguments, str) and arguments.strip():
                arguments = read_whole(arguments)
    if isinstance(arguments, list) and len(arguments) == 1:
        arguments = arguments[0]
    if arguments in (None, "", []):
        return {}
    return arguments if isinstance(arguments, dict) else None


def _converted(value: Any, kind: Any) -> Any:
    """The value as the schema's type, or None if it cannot be one."""
    if not isinstance(kind, str) or kind not in _TYPES:
        return value
    if kind == "string" and type(value) in (int, float):
        return json.dumps(value)
    if kind != "string" and isinstance(value, str):
        with suppress(Unreadable):
            value = read_whole(value)
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) in _TYPES[kind] else None


def _brief(name: Any) -> str:
    return repr(str(name)[:_LONGEST_NAME])
