"""Reading tool calls from a model's text, in whichever family's format it wrote them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from deepagents_rl.records import ToolCall
from deepagents_rl.tools.parsing.checking import Request, check, signatures
from deepagents_rl.tools.parsing.scanning import scan

__all__ = ["MAX_CALLS", "Parsed", "Request", "format_call", "parse_tool_calls"]

MAX_CALLS = 8
"""Calls in one turn. Sampling can fall into a loop, and each call may be a minute of commands."""


class Parsed(NamedTuple):
    requests: tuple[Request, ...]
    """Every attempt at a call, in the order written."""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(request.call for request in self.requests if request.call)

    @property
    def problems(self) -> tuple[str, ...]:
        """What to tell the model."""
        return tuple(request.problem for request in self.requests if request.problem)

    @property
    def attempted(self) -> bool:
        return bool(self.requests)


def parse_tool_calls(text: str, schemas: Sequence[Mapping[str, Any]], *, cut_off: bool = False) -> Parsed:
    """The calls in one turn, checked against OpenAI-shaped `schemas`. `cut_off` says that the text ends early."""
    tools = signatures(schemas)
    found = scan(text, tools, cut_off=cut_off)
    requests = [Request(None, item) if isinstance(item, str) else check(item, tools) for item in found[:MAX_CALLS]]
    if len(found) > MAX_CALLS:
        requests.append(Request(None, f"Error: a turn may have {MAX_CALLS} calls. The rest were not run."))
    return Parsed(tuple(requests))


def format_call(call: ToolCall) -> str:
    """A call in the form that the prompts teach."""
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"
