"""Bounds what clients can make the front hold. What is over a bound is refused at once."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_engine.contract import MAX_BODY_BYTES, MAX_OPEN_BYTES, UNSENT_SECONDS
from hotseat_engine.front.refusal import Refusal, refused
from hotseat_shared.sizes import format_size


class Limits:
    """ASGI middleware. A request counts from its first byte until its answer has been read."""

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self._app = app
        self._max_requests = max_requests
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].startswith(
            ("/v1/", "/tokenize", "/detokenize")
        ):
            await self._app(scope, receive, send)
            return
        size, whole = 0, False

        async def counted() -> Message:
            nonlocal size, whole
            try:
                message = await asyncio.wait_for(receive(), None if whole else UNSENT_SECONDS)
            except TimeoutError:
                raise Refusal(408, "the rest of the request did not arrive") from None
            whole = not message.get("more_body")
            if part := len(message.get("body", b"")):
                if refusal := self._over(size + part, part):
                    raise refusal
                size += part
                self._bytes += part
            return message

        self._requests += 1
        try:
            stated = int(Headers(scope=scope).get("content-length", 0))
            refusal = self._over(stated, stated) or self._queue_full()
            await (refused(refusal) if refusal else self._app)(scope, counted, send)
        finally:
            self._requests -= 1
            self._bytes -= size

    def _over(self, size: int, more: int) -> Refusal | None:
        if size > MAX_BODY_BYTES:
            return Refusal(413, f"the request is larger than {format_size(MAX_BODY_BYTES)}")
        if self._bytes + more > MAX_OPEN_BYTES:
            return Refusal(429, f"open requests already hold {format_size(self._bytes)}", code="queue_full")
        return None

    def _queue_full(self) -> Refusal | None:
        if self._requests > self._max_requests:
            return Refusal(
                429, f"the queue is full, with {self._max_requests} open requests", code="queue_full"
            )
        return None
