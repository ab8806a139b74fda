"""What the home grader and `darl serve` share: a socket, the token check, and a bounded read of a request's body."""

import base64
import binascii
import hmac
import socket
from collections.abc import Callable
from typing import Any

from fastapi import Depends, Request
from starlette.requests import HTTPConnection

from deepagents_rl.errors import InputError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
        ) from error


def require_token(token: str, refusal: Callable[[str], Exception]) -> Any:
    """A dependency for routes and sockets, which raises `refusal(advice)` unless the token was sent.

    FastAPI reads a body parameter before any dependency, so a route takes its body with `read_body` instead.
    """

    async def check(connection: HTTPConnection) -> None:
        if not hmac.compare_digest(presented_token(connection).encode(), token.encode()):
            raise refusal("Send the server's token as 'Authorization: Bearer TOKEN'.")

    return Depends(check)


def presented_token(connection: HTTPConnection) -> str:
    """A client that cannot set a header can put the token in its URL, as the password."""
    scheme, _, credentials = connection.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2].decode(errors="replace")
        except binascii.Error:
            return ""
    return credentials.strip().decode(errors="replace") if scheme.lower() == b"bearer" else ""


async def read_body(request: Request, limit: int, refusal: Callable[[str], Exception]) -> bytearray:
    """Raises `refusal(advice)` as soon as the body is known to be over `limit` bytes."""
    too_large = refusal(f"A request may have {limit:,} bytes at most.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return body
