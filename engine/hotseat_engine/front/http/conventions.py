"""What HTTP's clients take for granted, and neither uvicorn nor FastAPI gives them here."""

from email.utils import formatdate

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_shared.http.routes import clean_path
from hotseat_shared.http.sockets import Sockets


class Conventions:
    """The outermost ASGI middleware. As at the gateway, stray slashes are dropped, and HEAD works like GET.

    It also dates each response, and says so if the connection will not be kept alive.
    """

    def __init__(self, app: ASGIApp, sockets: Sockets) -> None:
        self._app = app
        self._sockets = sockets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Date"] = formatdate(usegmt=True)
                if self._sockets.crowded:
                    headers["Connection"] = "close"
            await send(message)

        # uvicorn keeps its own scope, by which it leaves out the body for a HEAD.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        await self._app({**scope, "method": method, "path": clean_path(scope["path"])}, receive, stamped)
