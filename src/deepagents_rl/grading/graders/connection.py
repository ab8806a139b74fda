"""The client's connection to the grader: it believes only sealed replies, and tells passing trouble from lasting."""

import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from pydantic import ValidationError

from deepagents_rl.background import in_background
from deepagents_rl.errors import GraderUnavailable, InputError
from deepagents_rl.grading.service.protocol import ErrorCode, Refusal, clean_token, seal
from deepagents_rl.records import Record
from deepagents_rl.retrying import retry

logger = logging.getLogger(__name__)

_CONNECT_S = 10.0
_REPLY_S = 30.0
_SLOWEST_BYTES_PER_S = 50_000
_MAX_REPLY_BYTES = 128 * 2**20
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.2, 20.0
_SMALLEST_BODY_LIMIT = 64 * 2**10
"""A 413 for less than this comes from a broken tunnel, and must not be scored as an oversize patch."""
_NGROK_QUOTA = ("725", "727")

T = TypeVar("T")
R = TypeVar("R", bound=Record)


class Outage(Exception):
    """No answer that can be believed. Trying again may help."""


class Closed(Exception):
    """The connection was closed by its owner."""


class TooLarge(Exception):
    """The grader, or a tunnel before it, takes no request of this size."""


@dataclass(frozen=True)
class _Reply:
    status: int
    headers: requests.structures.CaseInsensitiveDict[str]
    body: dict[str, Any]
    """Empty unless a JSON object came."""


class GraderConnection:
    """Sends `RemoteGrader`'s requests, and waits out outages. Safe to share between threads."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url = _clean_url(url)
        self._token = clean_token(token or "")
        if not self._token:
            raise InputError(f"The grader at {self.url} needs a token. Set SWE_GRADER_TOKEN to the one that it uses.")
        self.heard_at: float | None = None
        """When the grader last answered, on the monotonic clock."""
        self._closed: Future[Any] = Future()

    def close(self) -> None:
        with suppress(InvalidStateError):  # closed already
            self._closed.set_result(None)

    def pause(self, seconds: float) -> None:
        if wait([self._closed], seconds).done:
            raise Closed

    def persist(self, attempt: Callable[[bool], T], patience_s: float) -> T:
        """Call `attempt(is_retry)` until it gets through. Patience starts at its first failure, not before."""
        with suppress(Outage):
            return attempt(False)
        started, warned = time.monotonic(), False

        def warn(cause: BaseException, _: float) -> None:
            nonlocal warned
            if not warned and time.monotonic() - started > 5:
                warned = True
                logger.warning("The grader at %s is away (%s). Trying for %.0f s.", self.url, cause, patience_s)

        result = retry(
            lambda: attempt(True),
            lambda error: isinstance(error, Outage),
            patience_s=patience_s,
            first_s=FIRST_PAUSE_S,
            longest_s=LONGEST_PAUSE_S,
            before_pause=warn,
            sleep=self.pause,
        )
        if warned:
            logger.info("The grader is back after %.0f s.", time.monotonic() - started)
        return result

    def ask(
        self, path: str, kind: type[R], request: Record | None = None, *, wait_s: float = 0, anonymous: bool = False
    ) -> R:
        """One request, which the grader may hold for `wait_s`. Raises `GraderUnavailable` if the refusal will last."""
        token = "" if anonymous else self._token
        data = request.to_json().encode() if request else b""
        reply = self._exchange(path, data, token, wait_s + _REPLY_S + len(data) / _SLOWEST_BYTES_PER_S)
        sealed = reply.body.get("seal") == seal(reply.body, token)
        too_large = reply.body.get("code") == ErrorCode.TOO_LARGE if sealed else reply.status == 413
        if too_large and len(data) >= _SMALLEST_BODY_LIMIT:
            raise TooLarge
        if not sealed:
            raise self._explain_unsealed(reply)
        try:
            if "code" in reply.body:
                raise self._explain(Refusal.model_validate(reply.body))
            answer = kind.model_validate(reply.body)
        except ValidationError:
            raise Outage("a reply to some other request") from None
        self.heard_at = time.monotonic()
        return answer

    def _explain(self, refusal: Refusal) -> Exception:
        if refusal.code is ErrorCode.BAD_TOKEN:
            return GraderUnavailable(
                f"The grader at {self.url} refused the token. Set SWE_GRADER_TOKEN to the one that it uses."
            )
        if refusal.code in (ErrorCode.UNKNOWN_TASK, ErrorCode.TASK_DIFFERS, ErrorCode.UNGRADABLE):
            return GraderUnavailable(f"The grader at {self.url} says: {refusal.error}")
        return Outage(refusal.error)  # we send no bad requests, so one that is called bad was damaged on the way

    def _explain_unsealed(self, reply: _Reply) -> Exception:
        """What a reply without the grader's seal means."""
        if code := reply.headers.get("ngrok-error-code", "").rpartition("_")[2].strip():
            if code in _NGROK_QUOTA:
                return GraderUnavailable(
                    f"The ngrok account behind {self.url} has used up its quota (ERR_NGROK_{code}). "
                    "Open another tunnel, such as cloudflared, and set SWE_GRADER_URL to its address."
                )
            return Outage(
                f"ngrok's error {code[:8]}" + {"3200": ", tunnel offline", "8012": ", server down"}.get(code, "")
            )
        if "seal" in reply.body:
            return Outage("a damaged reply")
        # On first contact these mean a wrong address. From one that has worked, they are a tunnel's bad moment.
        if self.heard_at is None and reply.status in (301, 302, 303, 307, 308):
            return GraderUnavailable(
                f"{self.url} redirects elsewhere, and the token is never sent on. "
                "Set SWE_GRADER_URL to the final address; often that is the same one with https://."
            )
        if self.heard_at is None and reply.status in (401, 403):
            return GraderUnavailable(
                f"{self.url} refused the request (HTTP {reply.status}). "
                "Check SWE_GRADER_URL and SWE_GRADER_TOKEN, and that the tunnel asks for no login of its own."
            )
        return Outage(f"HTTP {reply.status} with a body that is not the grader's")

    def _exchange(self, path: str, data: bytes, token: str, timeout_s: float) -> _Reply:
        """Send on a thread that can be left behind, because nothing else can interrupt a blocked `requests` call."""
        self.pause(0)
        pending = in_background(lambda: _send(self.url + path, data, token, timeout_s), "grader-request")
        wait([pending, self._closed], 2 * timeout_s, FIRST_COMPLETED)  # a reply that drips trips no read timeout
        self.pause(0)
        try:
            return pending.result(0)
        except (TimeoutError, requests.Timeout):
            raise Outage("no reply in time") from None
        except requests.exceptions.SSLError:
            raise Outage("the TLS handshake failed") from None
        except (OSError, ValueError):  # `requests` raises the first, and lets the second out for some bad headers
            raise Outage("the connection failed or was cut") from None


def _send(url: str, data: bytes, token: str, timeout_s: float) -> _Reply:
    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        # As a plain header, the token would be replaced by any entry in ~/.netrc.
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        return request

    with requests.request(
        "POST" if data else "GET",
        url,
        data=data,
        headers={"Content-Type": "application/json", "ngrok-skip-browser-warning": "1"},
        auth=authorize,
        allow_redirects=False,
        stream=True,
        timeout=(_CONNECT_S, timeout_s),
    ) as response:
        content = bytearray()
        for chunk in response.iter_content(2**16):
            content += chunk
            if len(content) > _MAX_REPLY_BYTES:
                raise Outage("an endless reply")
    body = None
    with suppress(ValueError, RecursionError):
        body = json.loads(content)
    return _Reply(response.status_code, response.headers, body if isinstance(body, dict) else {})


def _clean_url(url: str) -> str:
    url = url.strip().rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = not any(character in "@?#" or character.isspace() for character in url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url
    # Not quoted: a token pasted into the wrong setting would end up in the log.
    raise InputError(
        "grader.url (SWE_GRADER_URL) must look like https://name.ngrok-free.app or http://127.0.0.1:8000, "
        "with no user name or query. Copy the address that the grader printed."
    )
