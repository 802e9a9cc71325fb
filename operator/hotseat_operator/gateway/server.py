"""The gateway's HTTP server."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import RawRequestMessage
from prometheus_client.registry import Collector

from hotseat_operator.gateway.batches.routes import BATCH_ROUTES, RUNNER
from hotseat_operator.gateway.batches.runner import Runner
from hotseat_operator.gateway.connections import replica_client
from hotseat_operator.gateway.cors import allow_origins, guarding_store
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.dispatch import Dispatcher
from hotseat_operator.gateway.errors import DiscreetHandler, error_responses, screening_expect
from hotseat_operator.gateway.keys import Callers, Keys, requiring
from hotseat_operator.gateway.metrics import metrics_route, scrape_engines
from hotseat_operator.gateway.model_ports import ModelPorts
from hotseat_operator.gateway.page import signing_in
from hotseat_operator.gateway.record import Recorder, return_id
from hotseat_operator.gateway.relay import Relay
from hotseat_operator.gateway.shutdown import DRAIN_SECONDS, GracefulShutdown, close_after
from hotseat_operator.gateway.stored.access import DATABASE
from hotseat_operator.gateway.stored.archive import Archive
from hotseat_operator.gateway.stored.files import FILE_ROUTES
from hotseat_operator.gateway.stored.responses import response_routes
from hotseat_operator.gateway.usage import usage_routes
from hotseat_operator.gateway.views import Gpus, views
from hotseat_operator.store.database import Database
from hotseat_operator.store.retention import keep_sweeping
from hotseat_shared.host import allow_many_connections
from hotseat_shared.routes import MODEL_ROUTES, clean_path
from hotseat_shared.sockets import BACKLOG, MAX_HEADER_BYTES, Sockets


@contextlib.asynccontextmanager
async def gateway(
    directory: Directory,
    host: str,
    port: int,
    *,
    keys: Keys | None = None,
    engine_key: str | None = None,
    gateway_key: Callable[[], bytes | None] = lambda: None,
    database: Database | None = None,
    traces_endpoint: str | None = None,
    origins: Collection[str] = (),
    gpus: Gpus = list,
    warning: Callable[[], str | None] = lambda: None,
    recorder: Recorder | None = None,
    shutdown: GracefulShutdown | None = None,
    routes: Iterable[web.RouteDef] = (),
    collectors: Iterable[Collector] = (),
    engine_metrics: bool = False,
) -> AsyncIterator[Callable[[], None]]:
    """Serves inside the `with`, and drains on the way out. It yields a function that aborts all requests.

    `origins` are those whose web pages may call it, as `parse_origin` spells them. The gateway closes
    its `database` when it ends. With `engine_metrics`, /metrics has every replica's series too.
    """
    allow_many_connections()
    recorder = recorder or Recorder()
    # Each request has a socket on either side.
    from_clients, to_replicas = Sockets(sides=2), Sockets(sides=2)

    async def close_if_crowded(request: web.Request, response: web.StreamResponse) -> None:
        if from_clients.crowded:
            close_after(response)

    @contextlib.asynccontextmanager
    async def listen(on_port: int, protocol: Callable[[], asyncio.BaseProtocol]) -> AsyncIterator[None]:
        async with from_clients.accepting(await _listeners(host, on_port), protocol):
            yield

    async with replica_client(to_replicas) as client, contextlib.AsyncExitStack() as background:
        archive = Archive(database) if database else None
        dispatcher = Dispatcher(
            directory,
            client,
            to_replicas,
            recorder,
            keyed=keys is not None,
            engine_key=engine_key,
            gateway_key=gateway_key,
            archive=archive,
        )
        relay = Relay(dispatcher, to_replicas)
        callers = Callers(keys)
        app = web.Application(
            middlewares=[recorder.middleware, signing_in, error_responses, requiring(callers)]
        )
        app.on_response_prepare.extend([return_id, relay.tell_limits])
        scrape = partial(scrape_engines, directory, client) if engine_metrics else None
        app.add_routes(
            [metrics_route([recorder.metrics, *collectors], callers, scrape), *usage_routes(recorder)]
        )
        model_ports = ModelPorts(directory)
        app.middlewares.extend([model_ports.confine, guarding_store(origins)])
        app.add_routes(web.post(path, relay.handle) for path in MODEL_ROUTES)
        app.add_routes([*views(directory, gpus, recorder.open, warning), *routes])
        app.add_routes([*FILE_ROUTES, *BATCH_ROUTES, *response_routes(archive)])
        if database and archive:
            app[DATABASE] = database
            background.push_async_callback(database.close)
            background.push_async_callback(archive.close)
            background.callback(asyncio.create_task(keep_sweeping(database)).cancel)
        await background.enter_async_context(recorder.exporting(database, traces_endpoint))
        if database:
            app[RUNNER] = Runner(database, directory, callers, dispatcher, recorder)
            await background.enter_async_context(app[RUNNER].running(shutdown))
        if origins:
            allow_origins(app, origins)
        if shutdown:
            app.on_response_prepare.append(shutdown.on_response)
        app.on_response_prepare.append(close_if_crowded)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=DRAIN_SECONDS)
        await runner.setup()
        assert runner.server is not None
        runner.server.request_handler = screening_expect(runner.server.request_handler)
        runner.server.request_factory = _with_clean_paths(runner.server.request_factory)
        protocol = partial(
            DiscreetHandler,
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
                yield relay.abort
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
