"""Serves the gateway's application on its ports."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import RawRequestMessage

from hotseat_operator.gateway.http.errors import RedactingHandler, screening_expect
from hotseat_operator.gateway.http.model_ports import ModelPorts
from hotseat_operator.gateway.http.shutdown import DRAIN_SECONDS, close_after
from hotseat_shared.http.routes import clean_path
from hotseat_shared.http.sockets import BACKLOG, MAX_HEADER_BYTES, Sockets


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, model_ports: ModelPorts
) -> AsyncIterator[None]:
    """Serves inside the `with`, and lets open requests finish on the way out."""
    # Each request has a socket on either side.
    from_clients = Sockets(sides=2)

    async def close_if_crowded(request: web.Request, response: web.StreamResponse) -> None:
        if from_clients.crowded:
            close_after(response)

    @contextlib.asynccontextmanager
    async def listen(on_port: int, protocol: Callable[[], asyncio.BaseProtocol]) -> AsyncIterator[None]:
        async with from_clients.accepting(await _listeners(host, on_port), protocol):
            yield

    app.on_response_prepare.append(close_if_crowded)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=DRAIN_SECONDS)
    await runner.setup()
    assert runner.server is not None
    runner.server.request_handler = screening_expect(runner.server.request_handler)
    runner.server.request_factory = _with_clean_paths(runner.server.request_factory)
    protocol = partial(
        RedactingHandler,
        runner.server,
        loop=asyncio.get_running_loop(),
        access_log=None,  # type: ignore[arg-type]
        # `BodyReader` inflates a body, as it does for an engine.
        auto_decompress=False,
        max_field_size=MAX_HEADER_BYTES,
    )
    try:
        # A Pod is ready once its own port answers, so that opens last.
        async with model_ports.serving(listen, protocol), listen(port, protocol):
            yield
    finally:
        await runner.cleanup()


def _with_clean_paths(make_request: Callable[..., web.BaseRequest]) -> Callable[..., web.BaseRequest]:
    """aiohttp routes a request before any middleware sees it, so its path is cleaned as it is made."""

    def make_clean(message: RawRequestMessage, *rest: Any) -> web.BaseRequest:
        url = message.url
        if (path := clean_path(url.raw_path)) != url.raw_path:
            message = message._replace(url=url.with_path(path, encoded=True, keep_query=True))
        return make_request(message, *rest)

    return make_clean


async def _listeners(host: str, port: int) -> list[socket.socket]:
    """asyncio binds every address that the host stands for. Its server itself never starts."""
    loop = asyncio.get_running_loop()
    async with await loop.create_server(asyncio.Protocol, host or None, port, start_serving=False) as server:
        listeners = [bound.dup() for bound in server.sockets]
    for listener in listeners:
        listener.listen(BACKLOG)
    return listeners
