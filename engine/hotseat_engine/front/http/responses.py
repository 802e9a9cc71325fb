"""Sends a request's events to its client, whole or as a stream, or sends a refusal."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotseat_engine.front.apis.interface import Encoder
from hotseat_engine.front.http.failover import MarkedEncoder
from hotseat_engine.front.outputs.event_stream import EventStream
from hotseat_engine.front.outputs.events import Delta, Event, Logprob
from hotseat_engine.front.requests.intake import while_connected
from hotseat_shared.http.events import HEADERS, UNREAD_SECONDS, EventWriter
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import error_format

_HEADERS = [(name.lower().encode(), value.encode()) for name, value in HEADERS.items()]
# More log probabilities than this are encoded in a thread, so that other streams go on.
_FEW_LOGPROBS = 16
# Waiting tokens go out in one write of up to about this size, so a front that falls behind works less.
_WRITE_BYTES = 2**14


def error_response(refusal: Refusal, scope: Scope) -> Response:
    """The refusal in the format of the API that the request was sent to."""
    return Response(error_format(scope["path"]).body(refusal), refusal.status, refusal.headers)


class _GeneratedResponse(Response, ABC):
    """Owns an open `EventStream`, and closes it when it ends, or its client leaves or stops reading."""

    def __init__(self, events: EventStream) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.closing(self._events), contextlib.suppress(TimeoutError, ClientDisconnect):
            try:
                async with while_connected(receive):
                    response = await self._respond(send)
            except Refusal as refusal:
                response = error_response(refusal, scope)
            if response:
                self._events.close()
                async with asyncio.timeout(UNREAD_SECONDS):
                    await response(scope, receive, send)

    @abstractmethod
    async def _respond(self, send: Send) -> Response | None:
        """Either sends the response or returns it."""


class WholeResponse(_GeneratedResponse):
    def __init__(self, events: EventStream, encoder: Encoder) -> None:
        super().__init__(events)
        self._encoder = encoder

    async def _respond(self, send: Send) -> Response:
        stream = self._events
        choices: defaultdict[int, list[Event]] = defaultdict(list)
        while not stream.finished:
            await stream.wait()
            while delta := stream.take():
                choices[delta.choice] += delta.events
        logprobs = sum(type(event) is Logprob for events in choices.values() for event in events)
        encode = partial(self._encoder.whole, choices, stream.usage)
        body = await asyncio.to_thread(encode) if logprobs > _FEW_LOGPROBS else encode()
        return Response(body, media_type="application/json")


class StreamedResponse(_GeneratedResponse):
    """Its headers wait for the first token or keep-alive, so that an early error gets its own status."""

    def __init__(self, events: EventStream, encoder: MarkedEncoder) -> None:
        super().__init__(events)
        self._encoder = encoder
        self._headers_sent = False

    async def _respond(self, send: Send) -> None:
        stream, encoder = self._events, self._encoder
        writer = EventWriter(partial(self._send, send), encoder.keep_alive())
        pending = b""
        async with writer.kept_alive():
            try:
                while not stream.finished:
                    if pending:
                        await writer.write(pending)
                        pending = b""
                    await stream.wait()
                    while len(pending) < _WRITE_BYTES and (delta := stream.take()):
                        pending += await self._encode(delta)
                pending += encoder.end(stream.usage)
            except Refusal as refusal:
                if not (self._headers_sent or pending):
                    raise
                stream.close()
                pending += encoder.error(refusal)
        async with asyncio.timeout(UNREAD_SECONDS):
            await self._send(send, pending, more=False)

    async def _encode(self, delta: Delta) -> bytes:
        usage, last = self._events.usage, self._events.finished
        # An echoed prompt brings all of its log probabilities in one delta.
        if len(delta.events) > _FEW_LOGPROBS:
            return await asyncio.to_thread(self._encoder.delta, delta, usage, last=last)
        return self._encoder.delta(delta, usage, last=last)

    async def _send(self, send: Send, events: bytes, more: bool = True) -> None:
        if not self._headers_sent:
            self._headers_sent = True
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": more})
