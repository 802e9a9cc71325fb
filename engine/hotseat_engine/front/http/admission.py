"""Decides whether a request gets in: by its key, and by the limits on open requests and their bodies."""

import asyncio
import contextlib
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_engine.front.http.responses import error_response
from hotseat_shared.bodies import BodyReader
from hotseat_shared.limits import Limits, check_expect
from hotseat_shared.refusal import Refusal
from hotseat_shared.routes import MODEL_ROUTES

# Every other path needs a key, so a new route is closed.
_OPEN_PATHS = frozenset({"/health", "/livez", "/metrics", "/openapi.json"})
_LINGER_SECONDS = 10


class Admission:
    """ASGI middleware. A request to a model counts as open from its first byte until its response is read.

    The route gets the body as plain UTF-8, and only after it has passed every check here.
    """

    def __init__(self, app: ASGIApp, keys: list[str] | None, limits: Limits) -> None:
        self._app = app
        self._keys = keys
        self._limits = limits
        self._bodies = BodyReader()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers, parts = request.headers, request.stream()
        unread: list[bytes] = []

        async def receive_again() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        with contextlib.ExitStack() as stack, contextlib.suppress(ClientDisconnect):
            try:
                check_expect(headers.get("expect", ""))
                if self._keys and scope["path"] not in _OPEN_PATHS:
                    _check_key(headers, self._keys)
                if request.method == "POST" and scope["path"] in MODEL_ROUTES:
                    count = stack.enter_context(self._limits.admitted(int(headers.get("content-length", 0))))
                    unread.append(await self._bodies.read(parts, headers.get("content-encoding", ""), count))
            except Refusal as refusal:
                stack.close()
                response = error_response(refusal, scope)
            else:
                await self._app(scope, receive_again, send)
                return
            await send(
                {
                    "type": "http.response.start",
                    "status": response.status_code,
                    "headers": response.raw_headers,
                }
            )
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            # If the connection closed under a client that is still sending, it would never read the refusal.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    async for _ in parts:
                        pass
            await send({"type": "http.response.body"})


def _check_key(headers: Headers, keys: list[str]) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Starlette decodes a header as Latin-1, so this gives back the bytes that were sent.
    given = token.encode("latin-1").strip()
    if not sum(secrets.compare_digest(given, key.encode()) for key in keys) or scheme.lower() != "bearer":
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
