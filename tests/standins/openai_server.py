"""An OpenAI-compatible chat server that plays a script, and is as strict as OpenAI about calls and their results."""

import json

from tests.standins.loopback import LoopbackServer, Reply, route


def calling(name, **arguments):
    return raw_call(name, json.dumps(arguments))


def raw_call(name, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"content": None, "tool_calls": [call]}


def refusal(status, message, headers=None):
    return Reply({"error": {"message": message, "type": "invalid_request_error"}}, status, headers or {})


class OpenAIServer(LoopbackServer):
    """`script` is a list of replies, or a function of the request: a text, a message or a `Reply`. Then: `Done.`"""

    def __init__(self, script=(), key=None, model="stand-in"):
        super().__init__()
        self.script = script if callable(script) else list(script)
        self.key, self.model, self.base_url = key, model, f"{self.url}/v1"

    @route("POST", "/v1/chat/completions")
    def complete(self, request):
        body, given = request.json(), request.headers.get("authorization")
        if self.key and given != f"Bearer {self.key}":
            return refusal(401, f"Incorrect API key provided: {given}")
        if body["model"] != self.model:
            return refusal(404, f"The model `{body['model']}` does not exist")
        awaited = set()
        for message in [*body["messages"], {"role": "end"}]:
            if message["role"] == "tool" and message.get("tool_call_id") in awaited:
                awaited.remove(message["tool_call_id"])
            elif message["role"] == "tool" or awaited:
                return refusal(400, "Each tool call must be followed by its own tool message.")
            else:
                awaited = {call["id"] for call in message.get("tool_calls", ())}
        answer = self.script(body) if callable(self.script) else self.script.pop(0) if self.script else "Done."
        if isinstance(answer, Reply):
            return answer
        message = {"role": "assistant"} | ({"content": answer} if isinstance(answer, str) else answer)
        reason = message.pop("finish_reason", "tool_calls" if "tool_calls" in message else "stop")
        return {
            "id": f"chatcmpl-{len(self.requests)}",
            "object": "chat.completion",
            "created": 0,
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": 700, "completion_tokens": 20, "total_tokens": 720},
        }
