"""The grader's routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Sequence
from contextlib import suppress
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
    GradeRequest,
    Health,
    Job,
    JobRequest,
    Jobs,
    Poll,
    Problem,
    Refusal,
    Refused,
    TaskStates,
    seal,
)
from deepagents_rl.records import Record
from deepagents_rl.tasks.patches.applying import MAX_PATCH_BYTES
from deepagents_rl.tasks.patches.parsing import patch_bytes

REQUESTS_PER_S = 100
REQUEST_BURST = 2000
MAX_WAITING = 128
"""Calls to `/grade`, each of which holds a connection for as long as its job takes."""

_STATUS = {
    Problem.BAD_REQUEST: 400,
    Problem.BAD_TOKEN: 401,
    Problem.UNKNOWN_TASK: 404,
    Problem.TASK_DIFFERS: 409,
    Problem.TOO_LARGE: 413,
    Problem.UNGRADABLE: 422,
    Problem.BUSY: 429,
    Problem.UNAVAILABLE: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_AFTER_S)}}

R = TypeVar("R", bound=Record)


def create_app(catalog: Catalog, queue: JobQueue, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(GZipMiddleware, minimum_size=4096)
    guarded = [Depends(_Gate(token).admit)]
    waiting = asyncio.Semaphore(MAX_WAITING)

    @app.exception_handler(Refused)
    @app.exception_handler(DarlError)
    @app.exception_handler(OSError)
    async def refuse(request: Request, error: Exception) -> Response:
        refusal = error.refusal if isinstance(error, Refused) else Refusal(code=Problem.UNAVAILABLE, error=str(error))
        return _reply(request, refusal, _STATUS[refusal.code])

    def submit(requests: Sequence[JobRequest]) -> list[Job]:
        digests = [request.content_digest() for request in requests]
        for request, digest in zip(requests, digests, strict=True):
            if request.digest not in (None, digest):
                raise Refused(Problem.BAD_REQUEST, "A job does not match its digest, so it was damaged on the way.")
            if len(patch_bytes(request.model_patch or "")) > MAX_PATCH_BYTES:
                raise Refused(Problem.TOO_LARGE, f"A patch may have {MAX_PATCH_BYTES:,} bytes at most.")
        jobs = queue.submit(catalog.find(requests), requests)
        return [job.replace(digest=digest) for job, digest in zip(jobs, digests, strict=True)]

    @app.get("/health")
    async def health(request: Request) -> Response:
        return _reply(request, Health())

    @app.post("/grade", dependencies=guarded)
    async def grade(request: Request) -> Response:
        asked = await _read(request, GradeRequest)
        if waiting.locked():
            raise Refused(Problem.BUSY, f"{MAX_WAITING} calls are waiting already. Try again shortly, or use /v1/jobs.")
        async with waiting:
            [job] = await run_in_threadpool(submit, [JobRequest(**asked.model_dump())])
            while job.state in ("queued", "running"):
                [job] = await _wait(queue, [job.job_id], MAX_WAIT_S)
        if job.verdict is None:
            raise Refused(Problem.BUSY, "The queue is full. Try again shortly.")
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


class _Gate:
    """Runs before any body is read. Only requests with the token count to the rate, so strangers cannot use it up."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._allowance, self._at = float(REQUEST_BURST), time.monotonic()

    async def admit(self, request: Request) -> None:
        if not hmac.compare_digest(_presented_token(request).encode(), self._token):
            raise Refused(Problem.BAD_TOKEN, "Send the grader's token as 'Authorization: Bearer TOKEN'.")
        now = time.monotonic()
        self._allowance, self._at = min(self._allowance + (now - self._at) * REQUESTS_PER_S, REQUEST_BURST), now
        if self._allowance < 1:
            raise Refused(Problem.BUSY, f"More than {REQUESTS_PER_S} requests a second. Send patches in batches.")
        self._allowance -= 1


def _presented_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _reply(request: Request, record: Record, status: int = 200) -> Response:
    body = record.model_dump()
    body["seal"] = seal(body, _presented_token(request))
    headers = {"Cache-Control": "no-store"} | _HEADERS.get(status, {})
    return Response(json.dumps(body), status, headers, "application/json")


async def _read(request: Request, kind: type[R]) -> R:
    """FastAPI's own parsing has no size limit, and echoes a bad body back."""
    too_large = Refused(Problem.TOO_LARGE, f"A request may have {MAX_REQUEST_BYTES:,} bytes at most.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
        return kind.model_validate(json.loads(body))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200] or "body"
        raise Refused(Problem.BAD_REQUEST, f"{place}: {first['msg']}.") from None
    except (ValueError, RecursionError, ClientDisconnect):
        raise Refused(Problem.BAD_REQUEST, "The body is not JSON, or was cut short.") from None


async def _wait(queue: JobQueue, job_ids: Sequence[str], seconds: float) -> list[Job]:
    """The jobs, once all have ended or the time is up. A waiting request holds no thread."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    deadline = loop.time() + seconds

    def notify() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(changed.set)

    with queue.watch(notify):
        while queue.holds_any(job_ids) and not queue.stopping.is_set() and (left := deadline - loop.time()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    changed.wait(), min(left, 1)
                )  # a signal handler sets `stopping`, and wakes nobody
            changed.clear()
    if queue.stopping.is_set() and queue.holds_any(job_ids):
        raise Refused(Problem.UNAVAILABLE, "The grader is stopping. It takes its jobs up when it starts again.")
    return await run_in_threadpool(queue.look, job_ids)
