"""Copies a response that comes in lines to a client, so that any replica can send the lines that are left."""

import asyncio
import contextlib
from collections.abc import Iterator

import aiohttp
from aiohttp import web

from hotseat_engine.contract import LAST_LINE, LINES_HEADER, WEIGHTS_HEADER
from hotseat_operator.gateway.record import CLIENT_GONE, RECORD
from hotseat_shared.http.events import UNREAD_SECONDS
from hotseat_shared.http.refusal import Refusal


class Lines:
    """One client's response, across all the replicas that serve it. It owns the count of the lines sent.

    The embeddings of a large request take gigabytes as JSON, so the gateway holds no more than one read of
    them. It never looks inside a line. The other end is the engine's `front/http/line_response.py`.
    """

    def __init__(self, request: web.Request) -> None:
        self.count = 0
        self.response = web.StreamResponse(headers={"Content-Type": "application/json"})
        self._request = request
        self._weights = ""

    @property
    def resume(self) -> dict[str, str]:
        """The headers that ask a replica for the rest."""
        return {WEIGHTS_HEADER: self._weights, LINES_HEADER: str(self.count)} if self.count else {}

    @contextlib.contextmanager
    def broken_by_errors(self) -> Iterator[None]:
        """After the status has gone, a refusal breaks the connection, so that the client sees a failure."""
        try:
            yield
        except Refusal as refusal:
            if not self.count:
                raise
            self._request[RECORD].refused = refusal.status, refusal.code
            if self._request.transport:
                self._request.transport.abort()

    async def copy(self, answer: aiohttp.ClientResponse) -> bytes | None:
        """Passes on one replica's whole lines. Returns its error's body if it ended with one.

        Raises `aiohttp.ClientError` if the replica is lost. A part of a line is then never sent.
        """
        self._weights, rest = answer.headers[WEIGHTS_HEADER], b""
        while data := await answer.content.readany():
            lines, end, rest = (rest + data).rpartition(b"\n")
            if end:
                self.count += lines.count(end) + 1
                await self._write(lines + end)
        if not rest:
            raise aiohttp.ClientPayloadError("the response ended before its last line")
        if rest != LAST_LINE:
            return rest
        await self._write(rest)
        return None

    async def _write(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await self.response.prepare(self._request)
                await self.response.write(data)
        # aiohttp's own error for a client that has left would be taken for a lost replica.
        except (ConnectionError, TimeoutError):
            raise Refusal(CLIENT_GONE[0], "the client has left", code=CLIENT_GONE[1]) from None
