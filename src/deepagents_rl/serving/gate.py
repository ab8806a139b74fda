"""The token and the size limit, checked on every route and socket before any body is read."""

import base64
import binascii
import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from deepagents_rl.serving.protocol import MAX_MESSAGE_BYTES


class Gate:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" or scope["path"] == "/health" else self._check(scope)
        await (refusal or self.app)(scope, receive, send)

    def _check(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if not hmac.compare_digest(_token_in(headers.get("authorization", "")), self._token):
            advice = "Send the server's token as 'Authorization: Bearer TOKEN'."
            return JSONResponse({"detail": advice}, 401, {"WWW-Authenticate": "Bearer"})
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "Send the body with a Content-Length."}, 411)
        if int(headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
            return JSONResponse({"detail": f"A request may have {MAX_MESSAGE_BYTES:,} bytes at most."}, 413)
        return None


def _token_in(header: str) -> bytes:
    """A client that cannot set a header can put the token in its URL, as the password."""
    scheme, _, credentials = header.encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except binascii.Error:
            return b""
    return credentials.strip() if scheme.lower() == b"bearer" else b""
