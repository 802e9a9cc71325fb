"""Makes an error answer of whatever is wrong with a request."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from hotseat_operator.gateway.record import RECORD
from hotseat_shared.refusal import Refusal

MALFORMED = (HttpProcessingError, web.RequestPayloadError)
_Outermost = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    # No name here outlives its clause: a kept error's traceback would hold the body until a collection.
    except Refusal as error:
        return _recorded(request, error)
    except web.HTTPClientError as error:
        return _recorded(request, Refusal(error.status, f"{error.reason}: {request.method} {request.path}"))
    except MALFORMED as error:
        return _recorded(request, Refusal(400, f"cannot read the body: {' '.join(str(error).split())[:200]}"))


def screening_expect(handler: _Outermost) -> _Outermost:
    """aiohttp answers `Expect` before any middleware, and with a 500 if its value is not Unicode."""

    async def screened(request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() in ("", "100-continue"):
            return await handler(request)
        return _refused(Refusal(417, "Expect can only be 100-continue"))

    return screened


def _recorded(request: web.Request, refusal: Refusal) -> web.Response:
    request[RECORD].refused = refusal.status, refusal.code
    return _refused(refusal)


def _refused(refusal: Refusal) -> web.Response:
    return web.Response(body=refusal.body, status=refusal.status, headers=refusal.headers)
