"""The gateway's own error answers, in OpenAI's shape."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from hotseat_engine.contract import MAX_BODY_BYTES, format_size


class Refused(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


@web.middleware
async def openai_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as error:
        refused = error
    except web.HTTPRequestEntityTooLarge:
        refused = Refused(413, f"the request is larger than {format_size(MAX_BODY_BYTES)}")
    except web.HTTPClientError as error:
        refused = Refused(error.status, f"{error.reason}: {request.method} {request.path}")
    headers = {"Retry-After": "5"} if refused.status == 503 else {}
    return web.json_response(refused.body, status=refused.status, headers=headers)
