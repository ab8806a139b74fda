"""The routes of an OpenEnv server."""

import json
from asyncio import wrap_future
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from deepagents_rl import __version__
from deepagents_rl.grading.service.web import read_body, require_token
from deepagents_rl.records import Record, Task
from deepagents_rl.serving.episodes import Episodes
from deepagents_rl.serving.protocol import (
    MAX_MESSAGE_BYTES,
    Code,
    EpisodeState,
    Observation,
    RequestError,
    ResetRequest,
    StepRequest,
    TaskQuery,
    TurnAction,
)
from deepagents_rl.serving.session import SocketSession, describe_invalid

_STATUS = {Code.CAPACITY_REACHED: 429, Code.SESSION_ERROR: 409}
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def create_app(episodes: Episodes, token: str) -> FastAPI:
    app = FastAPI(title="deepagents-rl", version="1.0.0", openapi_url=None)  # OpenEnv's API version
    guarded = APIRouter(dependencies=[require_token(token, partial(HTTPException, 401, headers=_CHALLENGE))])
    name = episodes.setup.env.name

    @app.exception_handler(RequestError)
    async def refuse(request: Request, refusal: RequestError) -> Response:
        status = _STATUS.get(refusal.code, 422)
        headers = {"Retry-After": "5"} if status == 429 else None
        return JSONResponse({"detail": str(refusal), "code": refusal.code}, status, headers)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @guarded.get("/openapi.json", include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        return app.openapi()

    @guarded.get("/metadata")
    async def metadata() -> dict[str, str]:
        return {"name": name, "description": f"The {name} environment of deepagents-rl.", "version": __version__}

    @guarded.get("/schema")
    async def schema() -> dict[str, Any]:
        kinds: dict[str, type[Record]] = {"action": TurnAction, "observation": Observation, "state": EpisodeState}
        return {name: kind.model_json_schema() for name, kind in kinds.items()}

    @guarded.get("/list_environments")
    async def list_environments() -> list[str]:
        return [name]

    @guarded.websocket("/ws")
    async def session(socket: WebSocket) -> None:
        await SocketSession(episodes).serve(socket)

    @guarded.post("/reset", openapi_extra=_documented(ResetRequest))
    async def reset(request: Annotated[ResetRequest, _body(ResetRequest)]) -> Response:
        return _json(await wrap_future(episodes.start(request).opening))

    @guarded.post("/step", openapi_extra=_documented(StepRequest))
    async def step(request: Annotated[StepRequest, _body(StepRequest)]) -> Response:
        return _json(await wrap_future(episodes.find(request.episode_id).act(request.action)))

    @guarded.get("/state")
    async def state(episode_id: str | None = None) -> Response:
        return _json(episodes.find(episode_id).state if episode_id else EpisodeState())

    guarded.include_router(_task_routes(episodes, name))
    app.include_router(guarded)
    return app


def _task_routes(episodes: Episodes, name: str) -> APIRouter:
    def check_name(env_name: str) -> None:
        if env_name != name:
            raise HTTPException(404, f"This server offers the environment {name}.")

    router = APIRouter(prefix="/{env_name}", dependencies=[Depends(check_name)])
    post = partial(router.post, openapi_extra=_documented(TaskQuery))

    @router.get("/splits")
    async def splits() -> list[dict[str, str]]:
        return [
            {"name": split, "type": split if split in ("train", "test") else "validation"} for split in episodes.splits
        ]

    @post("/num_tasks")
    async def num_tasks(query: Annotated[TaskQuery, _body(TaskQuery)]) -> dict[str, int]:
        return {"num_tasks": len(episodes.tasks(query.split))}

    @post("/task")
    async def task(query: Annotated[TaskQuery, _body(TaskQuery)]) -> dict[str, Any]:
        return {"task": _listed(episodes.tasks(query.split, query.index))[query.index]}

    @post("/tasks")
    @post("/task_range")
    async def tasks(query: Annotated[TaskQuery, _body(TaskQuery)]) -> dict[str, Any]:
        return {"tasks": _listed(episodes.tasks(query.split)[query.start : query.stop]), "env_name": name}

    return router


def _body(kind: type[Record]) -> Any:
    """A dependency that reads the request's body, once its token has been checked."""

    async def read(request: Request) -> Record:
        try:
            body = await read_body(request, MAX_MESSAGE_BYTES, partial(HTTPException, 413))
            return kind.model_validate(json.loads(body or "{}") or {})
        except ValidationError as error:
            raise RequestError(Code.VALIDATION_ERROR, describe_invalid(error)) from None
        except (ValueError, RecursionError, ClientDisconnect):
            raise RequestError(Code.VALIDATION_ERROR, "The body is not JSON, or was cut short.") from None

    return Depends(read)


def _documented(kind: type[Record]) -> dict[str, Any]:
    return {
        "requestBody": {"content": {"application/json": {"schema": {"$id": kind.__name__, **kind.model_json_schema()}}}}
    }


def _listed(tasks: Sequence[Task]) -> list[dict[str, str]]:
    """Each entry is an argument for a reset, and has no other column of the task."""
    return [{"instance_id": task.instance_id} for task in tasks]


def _json(record: Record) -> Response:
    """FastAPI's own encoder refuses the undecodable bytes that a patch may hold."""
    return Response(record.to_json(), media_type="application/json")
