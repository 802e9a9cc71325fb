"""How a gateway Pod leaves without losing a request."""

import asyncio
import contextlib
from collections.abc import Sized

from aiohttp import web

DRAIN_SECONDS = 300.0
# The gateway ends after it has been idle this long. A Service goes on sending it connections for a moment,
# and a client's next request may follow its last at once.
_LINGER_SECONDS = 3


def close_after(response: web.StreamResponse) -> None:
    """Makes a response that is being prepared the last one on its connection."""
    response.headers["Connection"] = "close"
    response.force_close()


class GracefulShutdown:
    """Once the drain has begun, asks each client to close its connection after the response.

    If the gateway closed an idle connection itself, the client's next request might be lost on it.
    """

    def __init__(self) -> None:
        self.begun = False

    async def on_response(self, request: web.Request, response: web.StreamResponse) -> None:
        if self.begun:
            close_after(response)

    async def drain(self, open_requests: Sized) -> None:
        """Returns when the gateway, which goes on serving, has had no request for a while."""
        self.begun, idle = True, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while idle < _LINGER_SECONDS:
                    await asyncio.sleep(1)
                    idle = 0 if open_requests else idle + 1
