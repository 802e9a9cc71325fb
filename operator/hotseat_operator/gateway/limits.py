"""Bounds what clients can make the gateway hold. It keeps each body to the end, for retries."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from hotseat_engine.contract import MAX_BODY_BYTES, MAX_OPEN_BYTES, UNSENT_SECONDS
from hotseat_operator.gateway.errors import Refused
from hotseat_shared.sizes import format_size

MAX_OPEN_REQUESTS = 16384


class Limits:
    def __init__(self) -> None:
        self._requests = self._bytes = 0

    @contextlib.asynccontextmanager
    async def body_of(self, request: web.Request) -> AsyncIterator[bytearray]:
        """The request counts until the `with` ends."""
        body = bytearray()
        self._requests += 1
        try:
            self._check(request.content_length or 0, request.content_length or 0)
            while part := await _next_part(request):
                self._check(len(body) + len(part), len(part))
                body += part
                self._bytes += len(part)
            yield body
        finally:
            self._requests -= 1
            self._bytes -= len(body)

    def _check(self, size: int, more: int) -> None:
        if size > MAX_BODY_BYTES:
            raise Refused.saying(413, f"the request is larger than {format_size(MAX_BODY_BYTES)}")
        if self._requests > MAX_OPEN_REQUESTS or self._bytes + more > MAX_OPEN_BYTES:
            held = f"{self._requests - 1} open requests of {format_size(self._bytes)}"
            raise Refused.saying(429, f"the gateway is full, with {held}", "queue_full")


async def _next_part(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.content.readany(), UNSENT_SECONDS)
    except TimeoutError:
        raise Refused.saying(408, "the rest of the request did not arrive") from None
