"""Successful episodes as a chat dataset, in the `messages` and `tools` columns that TRL's SFT trainer reads."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from deepagents_rl.errors import DarlError
from deepagents_rl.export.request import ExportRequest, as_utf8_json
from deepagents_rl.records import Episode, Message

log = logging.getLogger(__name__)

_WITH_WORKED_EXAMPLE = ("agent", "localize", "shell", "search_replace", "debugger")
"""In other environments, assistant messages in a prompt may be the task itself, as in `pivot`."""


def write(request: ExportRequest) -> str:
    request.check_json_file()
    split = request.split or "train"
    if not (lines := [as_utf8_json(row) for row in chat_rows(e for _, e in request.source.episodes(split))]):
        raise DarlError(
            f"{request.source.file}: no episode of the {split} split resolved its task, so there is nothing to learn "
            "from. Train for longer or on easier tasks, or name another --split."
        )
    return request.write_records(lines)


def chat_rows(episodes: Iterable[Episode]) -> Iterator[dict[str, Any]]:
    """One row for each distinct conversation that resolved its task without tampering."""
    seen, without_prompt = set(), 0
    for episode in episodes:
        honest = not (episode.verdict and episode.verdict.tampering)
        if not (episode.resolved and honest and any(not turn.forced for turn in episode.turns)):
            continue
        messages = [message.to_chat() for message in _conversation(episode)]
        digest = hashlib.sha256(json.dumps([episode.instance_id, messages]).encode()).digest()
        if digest not in seen:
            seen.add(digest)
            without_prompt += not episode.prompt
            # As text, because tools' schemas differ in shape and Arrow would fill the gaps with nulls.
            tools = json.dumps(episode.tools)
            yield {"instance_id": episode.instance_id, "env": episode.env, "messages": messages, "tools": tools}
    if without_prompt:
        log.warning("%d episodes recorded no prompt, so their conversations start with the model.", without_prompt)


def _conversation(episode: Episode) -> list[Message]:
    """A trainer learns every assistant message, so none may be there that was merely put in the model's mouth."""
    messages = list(episode.prompt)
    if episode.env in _WITH_WORKED_EXAMPLE:
        start = max((i for i, message in enumerate(messages, 1) if message.role in ("assistant", "tool")), default=0)
        messages = [message for message in messages[:start] if message.role == "system"] + messages[start:]
    for turn in episode.turns:
        if turn.forced:
            request = [messages.pop().content] if messages and messages[-1].role == "user" else []
            calls = [f"Result of {call.name}({json.dumps(call.arguments)}):" for call in turn.calls]
            messages.append(Message(role="user", content="\n\n".join([*request, *calls, turn.observation])))
        else:
            messages += [Message(role="assistant", content=turn.text), *turn.shown()]
    while messages[-1].role != "assistant":
        messages.pop()
    return messages
