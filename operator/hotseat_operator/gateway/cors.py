"""Lets the web pages of the allowed origins call the gateway. It answers as Starlette does for an engine."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from hotseat_shared.cors import ANY_ORIGIN, EXPOSED_HEADERS, MAX_AGE_SECONDS, METHODS

_PREFLIGHT_VARIES = "Origin, Access-Control-Request-Method, Access-Control-Request-Headers"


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
