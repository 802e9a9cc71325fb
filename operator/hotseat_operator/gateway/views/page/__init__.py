"""The status page: one document, the same for everyone. Its script fetches the data, with a key."""

import base64
import functools
import hashlib
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler


async def page(request: web.Request) -> web.Response:
    html, policy = _document()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    return web.Response(text=html, content_type="text/html", headers=headers | {"Cache-Control": "no-store"})


@web.middleware
async def signing_in(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A browser sends no key by itself. So its 401 carries the page, which then asks the user for one."""
    answer = await handler(request)
    if answer.status == 401 and request.path == "/" and "text/html" in request.headers.get("Accept", ""):
        answer = await page(request)
        answer.set_status(401)
        answer.headers["WWW-Authenticate"] = "Bearer"
    return answer


@functools.cache
def _document() -> tuple[str, str]:
    """The HTML, and a content security policy that allows only the page's own style and script."""
    html, style, script = (
        files(__name__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    policy = [
        "default-src 'none'",
        f"style-src {_source(style)}",
        f"script-src {_source(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",
    ]
    html = html.replace("<style></style>", f"<style>{style}</style>")
    return html.replace("</script>", f"{script}</script>"), "; ".join(policy)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
