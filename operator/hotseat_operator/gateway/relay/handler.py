"""Reads a client's request to a model, and has the response go back to that client."""

import asyncio

from aiohttp import web

from hotseat_operator.gateway.accounts.key_lines import UNLIMITED
from hotseat_operator.gateway.accounts.rate_limits import RateLimiter
from hotseat_operator.gateway.keys import ANONYMOUS, CALLER
from hotseat_operator.gateway.record import RECORD
from hotseat_operator.gateway.relay.body import Body
from hotseat_operator.gateway.relay.dispatch import Dispatcher, Exchange
from hotseat_operator.gateway.relay.lines import Lines
from hotseat_operator.gateway.relay.stream import Stream
from hotseat_shared.http.bodies import BodyReader
from hotseat_shared.http.limits import Limits
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import MODEL_ROUTES
from hotseat_shared.http.sockets import Sockets

MAX_OPEN_REQUESTS = 16384


class Relay:
    """The handler of every model route. It owns the limits on requests. Read `dispatch.py` next."""

    def __init__(self, dispatcher: Dispatcher, sockets: Sockets) -> None:
        self._dispatcher = dispatcher
        self._limits = Limits(MAX_OPEN_REQUESTS, sockets.max_requests)
        self._rates = RateLimiter()
        self._bodies = BodyReader()
        self._handlers: set[asyncio.Task[object]] = set()

    def abort(self) -> None:
        """Ends every open request at once."""
        for task in self._handlers:
            task.cancel()

    async def add_limit_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if (caller := request.get(CALLER)) and caller.rates != UNLIMITED and request.path in MODEL_ROUTES:
            response.headers.update(self._rates.headers(caller.name, caller.rates))

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if task := asyncio.current_task():
            self._handlers.add(task)
            task.add_done_callback(self._handlers.discard)
        caller, record, size = request[CALLER], request[RECORD], request.content_length or 0
        record.owner = caller.name
        if caller.rates != UNLIMITED:
            # The permit is closed when the record ends.
            record.tally.permit = self._rates.admit(caller.name, caller.rates, size if record.uses_gpu else 0)
        with self._limits.admitted(size, None if caller == ANONYMOUS else caller.name) as count:
            parts, encoding = request.content.iter_any(), request.headers.get("Content-Encoding", "")
            # The body is kept until the request ends, because another replica may need it.
            body = Body.parse(await self._bodies.read(parts, encoding, count))
            streamed = MODEL_ROUTES[request.path].streams and body.stream
            stream, lines = Stream(request) if streamed else None, Lines(request)
            key = _authorization(request)
            exchange = Exchange(
                request.path, body, caller.reach, record, key, stream, lines, count_body=count
            )
            if stream:
                await self._answer_streamed(exchange, stream)
                return stream.response
            with lines.broken_by_errors():
                if whole := await self._dispatcher.answer(exchange):
                    return web.Response(body=whole, content_type="application/json")
            return lines.response

    async def _answer_streamed(self, exchange: Exchange, stream: Stream) -> None:
        async with stream.open():
            try:
                await self._dispatcher.answer(exchange)
            except Refusal as refusal:
                if not stream.response.prepared:
                    raise
                exchange.record.refused = refusal.status, refusal.code
                await stream.write(exchange.route.errors.event(refusal, stream.sent))


def _authorization(request: web.Request) -> str:
    """The client's key as an engine takes it, however the client has sent it."""
    key = request.headers.get("x-api-key")
    return request.headers.get("Authorization") or (f"Bearer {key}" if key else "")
