"""A public address for the grader, through ngrok's SDK."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import ngrok

from deepagents_rl.errors import DarlError

_CONNECT_S = 60
_CLOSE_S = 5


def ngrok_session(authtoken: str) -> ngrok.SessionBuilder:
    return ngrok.SessionBuilder().authtoken(authtoken)


@asynccontextmanager
async def ngrok_tunnel(builder: ngrok.SessionBuilder, address: str) -> AsyncIterator[str]:
    """Forward a public URL, which this gives, to `host:port`. Once open, the SDK reconnects by itself."""
    try:
        async with asyncio.timeout(_CONNECT_S):
            session = await builder.connect()
            listener = await session.http_endpoint().listen()
    except (ValueError, TimeoutError) as error:
        cause = " ".join(map(str, error.args)) or "no answer"
        raise DarlError(
            f"ngrok did not open a tunnel ({cause}). Check NGROK_AUTHTOKEN, and that no other ngrok agent is running."
        ) from None
    forwarding = asyncio.ensure_future(listener.forward(address))
    try:
        yield listener.url()
    finally:
        forwarding.cancel()
        with suppress(ValueError, TimeoutError):
            await asyncio.wait_for(session.close(), _CLOSE_S)
