"""How a gateway Pod leaves without losing a request."""

import asyncio
import contextlib
from collections.abc import Sized

from aiohttp import web

DRAIN_SECONDS = 300.0
# Services go on sending new connections for a moment, and a client's next request follows its last at once.
_LINGER_SECONDS = 3


class GracefulShutdown:
    """A connection that is closed under a client's next request loses it. So clients are asked to close."""

    def __init__(self) -> None:
        self._begun = False

    async def on_response(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._begun:
            response.headers["Connection"] = "close"
            response.force_close()

    async def drain(self, open_requests: Sized) -> None:
        """It serves on meanwhile, and returns when it has had nothing to do for a while."""
        self._begun, idle = True, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while idle < _LINGER_SECONDS:
                    await asyncio.sleep(1)
                    idle = 0 if open_requests else idle + 1
