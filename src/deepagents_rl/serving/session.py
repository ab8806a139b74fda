"""OpenEnv's WebSocket session: one episode at a time, which ends with the connection."""

import json
from asyncio import wrap_future
from contextlib import suppress
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from deepagents_rl.serving.episodes import Episodes
from deepagents_rl.serving.protocol import Code, EpisodeState, RequestError, ResetRequest, TurnAction
from deepagents_rl.serving.remote_episode import RemoteEpisode


class SocketSession:
    """Answers the messages of one client's socket."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes
        self.episode: RemoteEpisode | None = None

    async def serve(self, socket: WebSocket) -> None:
        await socket.accept()
        try:
            with suppress(WebSocketDisconnect):
                while (frame := await socket.receive())["type"] == "websocket.receive":
                    if (answer := await self._answer(frame.get("text") or frame.get("bytes") or "")) is None:
                        await self._leave_episode()
                        await socket.close()
                        return
                    await socket.send_text(json.dumps(answer))
        finally:
            if self.episode:
                self.episode.abandon()

    async def _answer(self, raw: str | bytes) -> dict[str, Any] | None:
        try:
            message = json.loads(raw)
        except (ValueError, RecursionError):
            return _error(Code.INVALID_JSON, "The message is not JSON.")
        try:
            return await self._handle(message if isinstance(message, dict) else {})
        except ValidationError as error:
            return _error(Code.VALIDATION_ERROR, describe_invalid(error))
        except RequestError as refusal:
            return _error(refusal.code, str(refusal))

    async def _handle(self, message: dict[str, Any]) -> dict[str, Any] | None:
        match message.get("type"):
            case "reset":
                request = ResetRequest.model_validate(message.get("data", {}))
                await self._leave_episode()
                self.episode = self.episodes.start(request)
                result = self.episode.opening
            case "step":
                if self.episode is None:
                    raise RequestError(Code.SESSION_ERROR, "No episode is in play. Call reset.")
                result = self.episode.act(TurnAction.model_validate(message.get("data")))
            case "state":
                return {"type": "state", "data": (self.episode.state if self.episode else EpisodeState()).model_dump()}
            case "close":
                return None
            case _:
                raise RequestError(Code.UNKNOWN_TYPE, "type must be reset, step, state or close.")
        return {"type": "observation", "data": (await wrap_future(result)).model_dump()}

    async def _leave_episode(self) -> None:
        if self.episode:
            self.episode.abandon()
            await wrap_future(self.episode.ended)


def describe_invalid(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc']))[:80] or 'data'}: {e['msg']}" for e in error.errors()[:5])


def _error(code: Code, message: str) -> dict[str, Any]:
    return {"type": "error", "data": {"code": code, "message": message}}
