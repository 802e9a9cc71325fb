"""Sends JSON that is too long to hold, such as the embeddings of 100,000 texts, a few lines at a time."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotseat_engine.contract import LAST_LINE, WEIGHTS_HEADER
from hotseat_engine.front.http.responses import error_response
from hotseat_engine.front.requests.intake import while_connected
from hotseat_shared.http.events import UNREAD_SECONDS
from hotseat_shared.http.refusal import Refusal

log = logging.getLogger(__name__)

# Lines wait until they are this many bytes, so a short response goes out in one piece, with its length.
_WRITE_BYTES = 2**18


class LineResponse(Response):
    """Owns a generator of lines, and closes it when it ends, or its client leaves or stops reading.

    A refusal that comes before the first write gets its own status. A later one takes the place of the last
    line. A gateway reads it there, in its `lines.py`. Any other client's connection is then broken, so that
    it sees a failure.
    """

    def __init__(self, lines: AsyncGenerator[bytes], weights: str, *, to_gateway: bool) -> None:
        super().__init__()
        self._lines = lines
        self._to_gateway = to_gateway
        self._own_headers = [(b"content-type", b"application/json")]
        if to_gateway:
            self._own_headers.append((WEIGHTS_HEADER.lower().encode(), weights.encode()))
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pending = b""
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            try:
                async with while_connected(receive), contextlib.aclosing(self._lines) as parts:
                    async for part in parts:
                        if len(pending := pending + part) >= _WRITE_BYTES:
                            await self._write(send, pending, more=True)
                            pending = b""
            except Refusal as refusal:
                error = error_response(refusal, scope)
                if not self._begun:
                    return await error(scope, receive, send)
                log.warning("a response that had begun ends with %d: %s", refusal.status, refusal.message)
                await self._write(send, pending + error.body, more=not self._to_gateway)
            else:
                await self._write(send, pending + LAST_LINE, more=False)

    async def _write(self, send: Send, body: bytes, *, more: bool) -> None:
        async with asyncio.timeout(UNREAD_SECONDS):
            if not self._begun:
                self._begun = True
                headers = self._own_headers + ([] if more else [(b"content-length", b"%d" % len(body))])
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body, "more_body": more})
