"""What the grader and its client say to each other, and how each knows that it arrived whole.

A submitted patch carries a digest of itself. A reply carries a seal, keyed by the token that the server saw, and
names what it answers. So damage in either direction, the token included, shows as damage and not as an answer.
"""

import hashlib
import hmac
import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from deepagents_rl.errors import InputError
from deepagents_rl.records import Record, Verdict

SERVICE = "deepagents-rl-grader"
PROTOCOL_VERSION = 1

MAX_BATCH = 256
MAX_REQUEST_BYTES = 32 * 2**20
RETRY_AFTER_S = 5
MAX_WAIT_S = 75.0
"""The longest poll: over a minute, to spare a tunnel's quota, and under cloudflared's cut at 120 s."""

Outline = dict[str, str]
"""A short digest of each field of a task; see `outline.py`."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class GradeRequest(Record):
    """The body of `POST /grade`. Other fields are ignored: the grader trusts only its own task list."""

    instance_id: str
    model_patch: str | None
    timeout_s: Seconds | None = None


class JobRequest(GradeRequest):
    """One patch of a `Batch`, with the client's outline of its task and a digest of the whole."""

    model_config = ConfigDict(extra="forbid")  # or damage to the word "digest" would switch the check off

    outline: Outline = {}
    digest: str | None = None

    def content_digest(self) -> str:
        return digest_of([self.instance_id, self.model_patch, self.timeout_s, self.outline])


class Batch(Record):
    """The body of `POST /v1/jobs`."""

    jobs: list[JobRequest] = Field(max_length=MAX_BATCH)


class Poll(Record):
    """The body of `POST /v1/verdicts`: the jobs to report on, and how long to wait for them."""

    job_ids: list[Annotated[str, Field(max_length=64)]] = Field(max_length=MAX_BATCH)
    wait_s: float = Field(default=0, ge=0, allow_inf_nan=False)


class Job(Record):
    """Where a job stands. An `absent` job is not held, because it was lost or did not fit: submit it again."""

    job_id: str
    state: Literal["queued", "running", "done", "absent"]
    verdict: Verdict | None = None
    digest: str | None = None
    """In the reply to a submission, the digest of the request that this job answers."""


class Jobs(Record):
    """The reply to a `Batch` or a `Poll`, in its order."""

    jobs: list[Job]


class Health(Record):
    """The reply to `GET /health`."""

    status: Literal["ok"] = "ok"
    service: str = SERVICE
    protocol: int = PROTOCOL_VERSION


class TaskState(Record):
    """Whether the grader can grade one task now, and if not, why."""

    instance_id: str
    state: Literal["ready", "preparing", "set_aside", "ungradable"]
    reason: str = ""
    outline: Outline = {}


class TaskStates(Record):
    """The reply to `GET /v1/tasks`."""

    tasks: list[TaskState]


class ErrorCode(StrEnum):
    """Why the grader refused a request."""

    BAD_REQUEST = "bad_request"
    BAD_TOKEN = "bad_token"
    UNKNOWN_TASK = "unknown_task"
    TASK_DIFFERS = "task_differs"
    UNGRADABLE = "ungradable"
    TOO_LARGE = "too_large"
    BUSY = "busy"
    UNAVAILABLE = "unavailable"


class Refusal(Record):
    """The body of an error reply."""

    code: ErrorCode
    error: str


class Refused(Exception):
    """Raised in the server to answer with a `Refusal`."""

    def __init__(self, code: ErrorCode, error: str) -> None:
        super().__init__(error)
        self.refusal = Refusal(code=code, error=error)


def digest_of(value: Any) -> str:
    return hashlib.sha256(_canonical(value)).hexdigest()


def seal(body: Mapping[str, Any], token: str) -> str:
    content = {name: value for name, value in body.items() if name != "seal"}
    return hmac.new(token.encode(), _canonical(content), "sha256").hexdigest()


def clean_token(token: str) -> str:
    """The token without stray spaces. Refuses, without showing it, one that an HTTP header cannot carry."""
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("SWE_GRADER_TOKEN holds a line break or a character outside ASCII. Copy it again.")
    return token


def _canonical(value: Any) -> bytes:
    # ASCII escapes carry the lone surrogates that stand for a patch's undecodable bytes.
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
