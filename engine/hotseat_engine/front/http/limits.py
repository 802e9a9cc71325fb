"""Applies the limits on open requests and their bodies to the routes that a model serves."""

import contextlib

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_engine.front.http.responses import error_response
from hotseat_shared.limits import Limits, in_time
from hotseat_shared.refusal import Refusal
from hotseat_shared.routes import MODEL_ROUTES

_PATHS = ("/v1/", *MODEL_ROUTES)


class Limited:
    """ASGI middleware. A request counts as open from its first byte until its response has been read."""

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self._app = app
        self._limits = Limits(max_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].startswith(_PATHS):
            await self._app(scope, receive, send)
            return
        whole, stated = False, int(Headers(scope=scope).get("content-length", 0))

        async def counted() -> Message:
            nonlocal whole
            if whole:
                return await receive()
            message = await in_time(receive())
            whole = not message.get("more_body")
            count(message.get("body", b""))
            return message

        with contextlib.ExitStack() as stack:
            try:
                count = stack.enter_context(self._limits.admitted(stated))
            except Refusal as refusal:
                await error_response(refusal, scope)(scope, receive, send)
            else:
                await self._app(scope, counted, send)
