"""Tools as plain text, for a chat template that has no place for them."""

import json
from collections.abc import Sequence
from typing import Any

from deepagents_rl.envs.base import Prompt
from deepagents_rl.records import Message, ToolCall
from deepagents_rl.tools.parsing import format_call

_RESULT = "Result:\n{}"
"""Not a tag: a small model that has seen `<tool_response>` opens its own turns with it."""


def with_tools_listed(prompt: Prompt) -> list[Message]:
    """The prompt's messages, with its tools at the end of the system message."""
    messages = list(prompt.messages)
    rules = [messages.pop(0).content] if messages and messages[0].role == "system" else []
    return [Message(role="system", content="\n\n".join([*rules, _describe(prompt.tools)])), *messages]


def as_plain_text(message: Message) -> Message:
    """Calls become part of their message's text, and a result becomes the user's message."""
    if message.role == "tool":
        return Message(role="user", content=_RESULT.format(message.content))
    content = "\n".join(filter(None, [message.content, *map(format_call, message.calls)]))
    return Message(role=message.role, content=content)


def _describe(tools: Sequence[dict[str, Any]]) -> str:
    """Signatures cost a third of the tokens of JSON schemas."""
    lines = ["Tools:"]
    for tool in tools:
        function = tool.get("function", tool)
        schema = function.get("parameters") or {}
        arguments = (
            name if name in schema.get("required", ()) else f"{name}={json.dumps(spec.get('default'))}"
            for name, spec in schema.get("properties", {}).items()
        )
        lines.append(f"{function['name']}({', '.join(arguments)}): {function.get('description', '')}")
    lines.append("Call one like this:\n" + format_call(ToolCall(name="NAME", arguments={"ARGUMENT": "VALUE"})))
    return "\n".join(lines)
