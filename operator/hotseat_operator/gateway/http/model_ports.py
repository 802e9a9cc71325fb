"""A port for each model whose own Service goes through the gateways.

A client chooses its Host header and its body, but not the port at which its Service delivers it. So the port
alone says which model a connection may reach. The operator gives out the ports, in `status.gatewayPort`.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from hotseat_operator.gateway.directory import Directory, OneModel
from hotseat_operator.gateway.keys import CALLER
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.http.routes import MODEL_ROUTES

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
# What such a port serves besides the models' routes. The others tell of other models, or could call them.
_PATHS, _PREFIXES = ("/health", "/v1/models"), ("/v1/models/", "/v1/responses/")

_Protocol = Callable[[], asyncio.BaseProtocol]
# Accepts connections on a port inside the `with`.
Listen = Callable[[int, _Protocol], contextlib.AbstractAsyncContextManager[None]]


class ModelPorts:
    """Owns the listeners of those ports, and the model of each connection that has come in by one."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._listening: dict[str, tuple[int, contextlib.AsyncExitStack]] = {}
        # A connection keeps its model, even if its port goes to another.
        self._models: WeakKeyDictionary[asyncio.BaseProtocol, str] = WeakKeyDictionary()
        self._changed: asyncio.Queue[str] = asyncio.Queue()
        self._failing: set[str] = set()

    @web.middleware
    async def confine(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """It follows the check of the key, and narrows what that reaches to the connection's model."""
        if (key := self._models.get(request.protocol)) is None:
            return await handler(request)
        path = request.path
        if not (path in MODEL_ROUTES or path in _PATHS or path.startswith(_PREFIXES)):
            message = f"a model's own Service does not serve {path[:100]}; call the Service hotseat-gateway"
            raise Refusal(404, message)
        if caller := request.get(CALLER):
            request[CALLER] = replace(caller, reach=OneModel(key, caller.reach))
        return await handler(request)

    @contextlib.asynccontextmanager
    async def serving(self, listen: Listen, protocol: _Protocol) -> AsyncIterator[None]:
        """Follows the directory inside the `with`. The ports of the models known so far are open on entry."""

        async def follow() -> None:
            while True:
                await self._update(await self._changed.get(), listen, protocol)

        self._directory.subscribe(self._changed.put_nowait)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._close_all)
            for key in list(self._directory.models):
                await self._update(key, listen, protocol)
            stack.callback(asyncio.create_task(follow()).cancel)
            yield

    async def _update(self, key: str, listen: Listen, protocol: _Protocol) -> None:
        model = self._directory.models.get(key)
        port = model.status.gateway_port if model else None
        if key in self._listening and self._listening[key][0] != port:
            await self._listening.pop(key)[1].aclose()
        if port and key not in self._listening:
            listener = contextlib.AsyncExitStack()
            try:
                await listener.enter_async_context(listen(port, partial(self._connect, key, protocol)))
            except OSError as error:
                if key not in self._failing:
                    log.warning("cannot listen on port %d for the Service of %s: %s", port, key, error)
                self._failing.add(key)
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._changed.put_nowait, key)
                return
            self._listening[key] = port, listener
        self._failing.discard(key)

    def _connect(self, key: str, protocol: _Protocol) -> asyncio.BaseProtocol:
        connection = protocol()
        self._models[connection] = key
        return connection

    async def _close_all(self) -> None:
        while self._listening:
            await self._listening.popitem()[1][1].aclose()
