"""The routes of an OpenEnv server."""

from asyncio import wrap_future
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from deepagents_rl import __version__
from deepagents_rl.records import Record, Task
from deepagents_rl.serving.connection import Connection, describe_invalid
from deepagents_rl.serving.episodes import Episodes
from deepagents_rl.serving.gate import Gate
from deepagents_rl.serving.protocol import Action, Code, Observation, Refusal, Reset, State, Step, TaskQuery

_STATUS = {Code.CAPACITY_REACHED: 429, Code.SESSION_ERROR: 409}


def create_app(episodes: Episodes, token: str) -> FastAPI:
    app = FastAPI(title="deepagents-rl", version="1.0.0", docs_url=None, redoc_url=None)  # OpenEnv's API version
    app.add_middleware(Gate, token=token)
    name = episodes.arena.env.name

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        status = _STATUS.get(refusal.code, 422)
        headers = {"Retry-After": "5"} if status == 429 else None
        return JSONResponse({"detail": str(refusal), "code": refusal.code}, status, headers)

    @app.exception_handler(RequestValidationError)
    async def reject(request: Request, error: RequestValidationError) -> Response:
        return await refuse(request, Refusal(Code.VALIDATION_ERROR, describe_invalid(error.errors())))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @app.get("/metadata")
    async def metadata() -> dict[str, str]:
        return {"name": name, "description": f"The {name} environment of deepagents-rl.", "version": __version__}

    @app.get("/schema")
    async def schema() -> dict[str, Any]:
        return {kind.__name__.lower(): kind.model_json_schema() for kind in (Action, Observation, State)}

    @app.get("/list_environments")
    async def list_environments() -> list[str]:
        return [name]

    @app.websocket("/ws")
    async def session(socket: WebSocket) -> None:
        await Connection(episodes).serve(socket)

    @app.post("/reset")
    async def reset(request: Reset | None = None) -> Response:
        return _json(await wrap_future(episodes.start(request or Reset()).opening))

    @app.post("/step")
    async def step(request: Step) -> Response:
        return _json(await wrap_future(episodes.find(request.episode_id).act(request.action)))

    @app.get("/state")
    async def state(episode_id: str | None = None) -> Response:
        return _json(episodes.find(episode_id).state if episode_id else State())

    app.include_router(_task_routes(episodes, name))
    return app


def _task_routes(episodes: Episodes, name: str) -> APIRouter:
    def check_name(env_name: str) -> None:
        if env_name != name:
            raise HTTPException(404, f"This server offers the environment {name}.")

    router = APIRouter(prefix="/{env_name}", dependencies=[Depends(check_name)])

    @router.get("/splits")
    async def splits() -> list[dict[str, str]]:
        return [
            {"name": split, "type": split if split in ("train", "test") else "validation"} for split in episodes.splits
        ]

    @router.post("/num_tasks")
    async def num_tasks(query: TaskQuery) -> dict[str, int]:
        return {"num_tasks": len(episodes.tasks(query.split))}

    @router.post("/task")
    async def task(query: TaskQuery) -> dict[str, Any]:
        return {"task": _listed(episodes.tasks(query.split, query.index))[query.index]}

    @router.post("/tasks")
    @router.post("/task_range")
    async def tasks(query: TaskQuery) -> dict[str, Any]:
        return {"tasks": _listed(episodes.tasks(query.split)[query.start : query.stop]), "env_name": name}

    return router


def _listed(tasks: Sequence[Task]) -> list[dict[str, str]]:
    """Each entry is an argument for a reset, and has no other column of the task."""
    return [{"instance_id": task.instance_id} for task in tasks]


def _json(record: Record) -> Response:
    """FastAPI's own encoder refuses the undecodable bytes that a patch may hold."""
    return Response(record.to_json(), media_type="application/json")
