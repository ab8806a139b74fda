"""Episodes in Harbor's Agent Trajectory Interchange Format."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from deepagents_rl import __version__
from deepagents_rl.errors import InputError
from deepagents_rl.export.request import ExportRequest, as_utf8_json
from deepagents_rl.records import Episode, Message, ToolCall
from deepagents_rl.runs.run import RunFacts

SCHEMA_VERSION = "ATIF-v1.7"

Json = dict[str, Any]


def write(request: ExportRequest) -> str:
    source, out = request.source, request.out
    if out.is_file():
        raise InputError(f"--out {out} is a file, and this format is a folder with one file an episode.")
    facts, count = RunFacts.read(source.folder), 0
    for position, episode in source.episodes(request.split):
        out.mkdir(parents=True, exist_ok=True)
        name = f"{position + 1:06d}-{re.sub(r'[^A-Za-z0-9_.-]', '_', episode.instance_id)[:120]}.json"
        (out / name).write_text(as_utf8_json(_trajectory(episode, position, facts.name, facts.model)), encoding="utf-8")
        count += 1
    if not count:
        raise InputError(f"{source.file}: has no episode of that split and step. Leave out --split or @STEP.")
    return f"Episodes exported: {count}"


def _trajectory(episode: Episode, position: int, run: str, model: str | None) -> Json:
    steps = [*_prompt_steps(episode.prompt), *_turn_steps(episode)] or [{"source": "system", "message": ""}]
    if episode.started_at:
        steps[0]["timestamp"] = datetime.fromtimestamp(episode.started_at, UTC).isoformat()
    agent = {"name": "deepagents-rl", "version": __version__, "model_name": model}
    outcome = {"instance_id", "env", "split", "step", "stop", "reward", "reward_parts", "resolved", "patch", "error"}
    return {
        "schema_version": SCHEMA_VERSION,
        "session_id": f"{run}-{position + 1}",
        "agent": agent | {"tool_definitions": list(episode.tools) or None},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": {
            "total_prompt_tokens": sum(turn.input_tokens for turn in episode.turns if not turn.forced),
            "total_completion_tokens": sum(turn.output_tokens for turn in episode.turns if not turn.forced),
            "total_steps": len(steps),
        },
        "extra": episode.model_dump(include=outcome),
    }


def _prompt_steps(prompt: Sequence[Message]) -> Iterator[Json]:
    """A worked example or recorded history is marked as copied, which keeps it out of training data."""
    copied = max((index for index, message in enumerate(prompt) if message.role in ("assistant", "tool")), default=-1)
    for index, message in enumerate(prompt):
        if message.role == "assistant":
            results = takewhile(lambda later: later.role == "tool", prompt[index + 1 :])
            step = _agent_step(f"prompt_{index}", message.content, message.calls, list(results))
        elif message.role == "tool":
            continue
        else:
            step = {"source": message.role, "message": message.content}
        yield step | ({"is_copied_context": True} if index <= copied and message.role != "system" else {})


def _turn_steps(episode: Episode) -> Iterator[Json]:
    for number, turn in enumerate(episode.turns, 1):
        step = _agent_step(f"turn_{number}", turn.text, turn.calls, turn.shown())
        if turn.forced:
            yield step | {"llm_call_count": 0}
        else:
            tokens = {"prompt_tokens": turn.input_tokens, "completion_tokens": turn.output_tokens}
            yield step | {"llm_call_count": 1, "metrics": tokens, "extra": {"cut_off": turn.cut_off}}


def _agent_step(name: str, text: str, calls: Sequence[ToolCall], results: Sequence[Message]) -> Json:
    step: Json = {"source": "agent", "message": text}
    if calls:
        step["tool_calls"] = [
            {"tool_call_id": f"{name}_{index}", "function_name": call.name, "arguments": call.arguments}
            for index, call in enumerate(calls)
        ]
    if results:
        # An attempt that could not be read has a result and no call, so then the two lists do not line up.
        paired = len(results) == len(calls)
        step["observation"] = {
            "results": [
                {"source_call_id": f"{name}_{index}" if paired else None, "content": result.content}
                for index, result in enumerate(results)
            ]
        }
    return step
