"""The grader's routes."""

import asyncio
import json
import time
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.gzip import GZipMiddleware
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from deepagents_rl.errors import DarlError
from deepagents_rl.grading.service.catalog import Catalog
from deepagents_rl.grading.service.jobs import JobQueue
from deepagents_rl.grading.service.protocol import (
    MAX_REQUEST_BYTES,
    MAX_WAIT_S,
    RETRY_AFTER_S,
    Batch,
    ErrorCode,
    GradeRequest,
    Health,
    Job,
    JobRequest,
    Jobs,
    Poll,
    Refusal,
    Refused,
    TaskStates,
    seal,
)
from deepagents_rl.grading.service.web import presented_token, read_body, require_token
from deepagents_rl.records import Record
from deepagents_rl.tasks.patches.applying import MAX_PATCH_BYTES
from deepagents_rl.tasks.patches.parsing import patch_bytes

REQUESTS_PER_S = 100
REQUEST_BURST = 2000
MAX_WAITING = 128
"""Calls to `/grade`, each of which holds a connection for as long as its job takes."""

_STATUS = {
    ErrorCode.BAD_REQUEST: 400,
    ErrorCode.BAD_TOKEN: 401,
    ErrorCode.UNKNOWN_TASK: 404,
    ErrorCode.TASK_DIFFERS: 409,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.UNGRADABLE: 422,
    ErrorCode.BUSY: 429,
    ErrorCode.UNAVAILABLE: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_AFTER_S)}}

R = TypeVar("R", bound=Record)


def create_app(catalog: Catalog, queue: JobQueue, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(GZipMiddleware, minimum_size=4096)
    guarded = [require_token(token, partial(Refused, ErrorCode.BAD_TOKEN)), Depends(_RateLimit().count)]
    waiting = asyncio.Semaphore(MAX_WAITING)

    @app.exception_handler(Refused)
    @app.exception_handler(DarlError)
    @app.exception_handler(OSError)
    async def refuse(request: Request, error: Exception) -> Response:
        refusal = error.refusal if isinstance(error, Refused) else Refusal(code=ErrorCode.UNAVAILABLE, error=str(error))
        return _reply(request, refusal, _STATUS[refusal.code])

    def submit(requests: Sequence[JobRequest]) -> list[Job]:
        digests = [request.content_digest() for request in requests]
        for request, digest in zip(requests, digests, strict=True):
            if request.digest not in (None, digest):
                raise Refused(ErrorCode.BAD_REQUEST, "A job does not match its digest, so it was damaged on the way.")
            if len(patch_bytes(request.model_patch or "")) > MAX_PATCH_BYTES:
                raise Refused(ErrorCode.TOO_LARGE, f"A patch may have {MAX_PATCH_BYTES:,} bytes at most.")
        jobs = queue.submit(catalog.find(requests), requests)
        return [job.replace(digest=digest) for job, digest in zip(jobs, digests, strict=True)]

    @app.get("/health")
    async def health(request: Request) -> Response:
        return _reply(request, Health())

    @app.post("/grade", dependencies=guarded)
    async def grade(request: Request) -> Response:
        asked = await _read(request, GradeRequest)
        if waiting.locked():
            raise Refused(
                ErrorCode.BUSY, f"{MAX_WAITING} calls are waiting already. Try again shortly, or use /v1/jobs."
            )
        async with waiting:
            [job] = await run_in_threadpool(submit, [JobRequest(**asked.model_dump())])
            while job.state in ("queued", "running"):
                [job] = await _wait(queue, [job.job_id], MAX_WAIT_S)
        if job.verdict is None:
            raise Refused(ErrorCode.BUSY, "The queue is full. Try again shortly.")
        return Response(job.verdict.to_json(), media_type="application/json")

    @app.get("/v1/tasks", dependencies=guarded)
    def list_tasks(request: Request) -> Response:
        return _reply(request, TaskStates(tasks=catalog.states()))

    @app.post("/v1/jobs", dependencies=guarded)
    async def submit_jobs(request: Request) -> Response:
        jobs = await run_in_threadpool(submit, (await _read(request, Batch)).jobs)
        return _reply(request, Jobs(jobs=jobs), 429 if any(job.state == "absent" for job in jobs) else 200)

    @app.post("/v1/verdicts", dependencies=guarded)
    async def poll_verdicts(request: Request) -> Response:
        poll = await _read(request, Poll)
        return _reply(request, Jobs(jobs=await _wait(queue, poll.job_ids, min(poll.wait_s, MAX_WAIT_S))))

    return app


class _RateLimit:
    """Comes after the token check, so that strangers cannot use it up."""

    def __init__(self) -> None:
        self._allowance, self._at = float(REQUEST_BURST), time.monotonic()

    async def count(self) -> None:
        now = time.monotonic()
        self._allowance, self._at = min(self._allowance + (now - self._at) * REQUESTS_PER_S, REQUEST_BURST), now
        if self._allowance < 1:
            raise Refused(ErrorCode.BUSY, f"More than {REQUESTS_PER_S} requests a second. Send patches in batches.")
        self._allowance -= 1


def _reply(request: Request, record: Record, status: int = 200) -> Response:
    body = record.model_dump()
    body["seal"] = seal(body, presented_token(request))
    headers = {"Cache-Control": "no-store"} | _HEADERS.get(status, {})
    return Response(json.dumps(body), status, headers, "application/json")


async def _read(request: Request, kind: type[R]) -> R:
    """FastAPI's own parsing has no size limit, and echoes a bad body back."""
    try:
        body = await read_body(request, MAX_REQUEST_BYTES, partial(Refused, ErrorCode.TOO_LARGE))
        return kind.model_validate(json.loads(body))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200] or "body"
        raise Refused(ErrorCode.BAD_REQUEST, f"{place}: {first['msg']}.") from None
    except (ValueError, RecursionError, ClientDisconnect):
        raise Refused(ErrorCode.BAD_REQUEST, "The body is not JSON, or was cut short.") from None


async def _wait(queue: JobQueue, job_ids: Sequence[str], seconds: float) -> list[Job]:
    """The jobs, once all have ended or the time is up. A waiting request holds no thread."""
    deadline, waiting = time.monotonic() + seconds, set(map(asyncio.wrap_future, queue.ends_of(job_ids)))
    try:
        while waiting and not queue.stopping.is_set() and (left := deadline - time.monotonic()) > 0:
            _, waiting = await asyncio.wait(waiting, timeout=min(left, 1))  # setting `stopping` wakes nobody
    finally:
        for end in waiting:
            end.cancel()
    if queue.stopping.is_set() and queue.ends_of(job_ids):
        raise Refused(ErrorCode.UNAVAILABLE, "The grader is stopping. It takes its jobs up when it starts again.")
    return await run_in_threadpool(queue.look, job_ids)
