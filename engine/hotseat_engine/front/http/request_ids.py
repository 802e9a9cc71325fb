"""Gives each request an id, or takes the gateway's, and logs how the request ended."""

import logging
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_shared.logs import REQUEST_ID_HEADER, id_for, request_id

log = logging.getLogger(__name__)


class RequestIds:
    """ASGI middleware. It handles only POSTs, so that probes and scrapes do not fill the log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        name, status, began = id_for(Headers(scope=scope).get(REQUEST_ID_HEADER)), None, time.monotonic()
        request_id.set(name)

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[REQUEST_ID_HEADER] = name
            await send(message)

        try:
            await self._app(scope, receive, stamped)
        finally:
            path, took = scope["path"][:100], round(time.monotonic() - began, 3)
            fields = {"path": path, "status": status, "seconds": took}
            log.info("request %s: %r answered %s in %g s", name, path, status, took, extra={"fields": fields})
