"""Decides whether a request gets in: by its key, and by the limits on open requests and their bodies."""

import asyncio
import contextlib
import math
import secrets
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_engine.contract import DEADLINE_HEADER, GATEWAY_HEADER, KEY_HEADER
from hotseat_engine.front.http.responses import error_response
from hotseat_engine.front.replica import Replica
from hotseat_engine.front.requests.standing import request_standing
from hotseat_engine.ipc.messages import Standing
from hotseat_shared.http.bodies import BodyReader
from hotseat_shared.http.limits import Limits, check_expect
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import MODEL_ROUTES

# Every other path needs a key, so a new route is closed.
_OPEN_PATHS = frozenset({"/health", "/livez", "/metrics", "/openapi.json"})
_LINGER_SECONDS = 10


class Admission:
    """ASGI middleware. A request to a model counts as open from its first byte until its response is read.

    The route gets the body as plain UTF-8, and only after it has passed every check here. It finds out whose
    request it is in `request_standing`.
    """

    def __init__(self, app: ASGIApp, replica: Replica, limits: Limits) -> None:
        self._app = app
        self._replica = replica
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
                keys = self._replica.options.api_key
                key = _check_key(headers, keys) if keys and scope["path"] not in _OPEN_PATHS else ""
                if request.method == "POST" and scope["path"] in MODEL_ROUTES:
                    request_standing.set(standing := await self._standing(headers, key))
                    stated = int(headers.get("content-length", 0))
                    share = None if standing == Standing() else standing.share
                    count = stack.enter_context(self._limits.admitted(stated, share))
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

    async def _standing(self, headers: Headers, key: str) -> Standing:
        """The key's name counts only if a gateway vouches for it. Anybody may send a deadline."""
        if GATEWAY_HEADER in headers and await self._replica.trusts(headers[GATEWAY_HEADER]):
            key = headers.get(KEY_HEADER, key)
        if (deadline := headers.get(DEADLINE_HEADER)) is None:
            return Standing(key)
        with contextlib.suppress(ValueError):
            if math.isfinite(seconds := float(deadline)):
                return Standing(key, due=time.monotonic() + seconds)
        raise Refusal(400, f"the header {DEADLINE_HEADER} is not a number of seconds")


def _check_key(headers: Headers, keys: list[str]) -> str:
    """Returns a name for the client's key, which no percent-encoded name from a gateway can equal."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients send the second header, and Claude Code may send both.
    tokens = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    # Starlette decodes a header as Latin-1, so this gives back the bytes that were sent.
    given = [each.encode("latin-1").strip() for each in tokens if each]
    matches = [sum(secrets.compare_digest(each, key.encode()) for each in given) > 0 for key in keys]
    if not any(matches):
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
    return f"#{matches.index(True)}" if keys[1:] else ""
