"""Lets the web pages of the allowed origins call the gateway. It answers as Starlette does for an engine."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from hotseat_shared.http.cors import ANY_ORIGIN, EXPOSED_HEADERS, MAX_AGE_SECONDS, METHODS
from hotseat_shared.http.refusal import Refusal

_PREFLIGHT_VARIES = "Origin, Access-Control-Request-Method, Access-Control-Request-Headers"
# A POST under one of these paths writes to the store.
_STORING = ("/v1/files", "/v1/batches", "/v1/responses")


def guarding_store(origins: Collection[str]) -> Middleware:
    """A browser lets any page post a form or plain text without a preflight, and only hides the answer.

    That would be enough to fill the store of a gateway without keys. A key or JSON needs a preflight.
    """

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin and request.method == "POST" and request.path.startswith(_STORING):
            has_key = "Authorization" in request.headers or "x-api-key" in request.headers
            allowed = origin in origins or ANY_ORIGIN in origins
            if not (allowed or has_key or request.content_type == "application/json"):
                way_out = "name its origin in --allowed-origins, or in the chart's gateway.allowedOrigins"
                raise Refusal(403, f"this web page may not write to the store; {way_out}")
        return await handler(request)

    return check


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    """A browser sends no key with a preflight, so that is answered before any other middleware runs."""

    def permission(request: web.Request) -> dict[str, str]:
        origin = request.headers.get("Origin")
        allowed = ANY_ORIGIN if ANY_ORIGIN in origins else origin
        return {"Access-Control-Allow-Origin": allowed} if origin and allowed and allowed in origins else {}

    @web.middleware
    async def preflights(request: web.Request, handler: Handler) -> web.StreamResponse:
        method = request.headers.get("Access-Control-Request-Method")
        if request.method != "OPTIONS" or method is None or "Origin" not in request.headers:
            return await handler(request)
        headers = {
            "Vary": _PREFLIGHT_VARIES,
            "Access-Control-Allow-Methods": ", ".join(METHODS),
            "Access-Control-Max-Age": str(MAX_AGE_SECONDS),
        }
        if not permission(request) or method not in METHODS:
            fault = "method" if permission(request) else "origin"
            return web.Response(status=400, text=f"Disallowed CORS {fault}", headers=headers)
        if (asked := request.headers.get("Access-Control-Request-Headers")) and asked.isprintable():
            headers["Access-Control-Allow-Headers"] = asked
        # A public page asks this before it calls a private address, such as that of `hotseat up`.
        if "Access-Control-Request-Private-Network" in request.headers:
            headers["Access-Control-Allow-Private-Network"] = "true"
        return web.Response(text="OK", headers=headers)

    async def permit(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.setdefault("Vary", "Origin")
        if headers := permission(request):
            response.headers.update(headers | {"Access-Control-Expose-Headers": ", ".join(EXPOSED_HEADERS)})

    app.middlewares.insert(0, preflights)
    app.on_response_prepare.append(permit)
