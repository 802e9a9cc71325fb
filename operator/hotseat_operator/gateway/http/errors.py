"""Turns whatever is wrong with a request into an error response, in the format of the request's API."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from hotseat_operator.gateway.record import RECORD
from hotseat_shared.http.limits import check_expect
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import error_format

_MALFORMED = (HttpProcessingError, web.RequestPayloadError)
_Outermost = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class RedactingHandler(web.RequestHandler):
    """aiohttp's answer to a malformed request, and its log, quote the line at fault, which may be a key."""

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, _MALFORMED):
            return super().handle_error(request, status, exc, message)
        cause = "the request is not valid HTTP; look for a line break in a header, or one that is very long"
        response = _response(request, Refusal(400, cause))
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(kwargs.get("exc_info"), _MALFORMED):
            super().log_exception(*args, **kwargs)


@web.middleware
async def error_responses(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    # No variable keeps an error past its clause. Its traceback would hold the body until a collection.
    except Refusal as error:
        return _recorded(request, error)
    except web.HTTPClientError as error:
        return _recorded(request, Refusal(error.status, f"{error.reason}: {request.method} {request.path}"))
    except _MALFORMED as error:
        return _recorded(request, Refusal(400, f"cannot read the body: {' '.join(str(error).split())[:200]}"))


def screening_expect(handler: _Outermost) -> _Outermost:
    """Refuses an unknown `Expect` header.

    aiohttp handles that header before any middleware, and answers 500 if its value is not Unicode.
    """

    async def screened(request: web.BaseRequest) -> web.StreamResponse:
        try:
            check_expect(request.headers.get("Expect", ""))
        except Refusal as refusal:
            return _response(request, refusal)
        return await handler(request)

    return screened


def _recorded(request: web.Request, refusal: Refusal) -> web.Response:
    request[RECORD].refused = refusal.status, refusal.code
    return _response(request, refusal)


def _response(request: web.BaseRequest, refusal: Refusal) -> web.Response:
    body = error_format(request.path).body(refusal)
    return web.Response(body=body, status=refusal.status, headers=refusal.headers)
