"""Puts the gateway together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from functools import partial

from aiohttp import web
from prometheus_client.registry import Collector

from hotseat_operator.gateway.batches.routes import BATCH_ROUTES, RUNNER
from hotseat_operator.gateway.batches.runner import Runner
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.http.cors import allow_origins, guarding_store
from hotseat_operator.gateway.http.errors import error_responses
from hotseat_operator.gateway.http.listening import listening
from hotseat_operator.gateway.http.model_ports import ModelPorts
from hotseat_operator.gateway.http.shutdown import GracefulShutdown
from hotseat_operator.gateway.keys import Callers, Keys, requiring
from hotseat_operator.gateway.record import Recorder, add_id_header
from hotseat_operator.gateway.relay.connections import replica_client
from hotseat_operator.gateway.relay.dispatch import Dispatcher
from hotseat_operator.gateway.relay.handler import Relay
from hotseat_operator.gateway.stored.access import DATABASE
from hotseat_operator.gateway.stored.archive import Archive
from hotseat_operator.gateway.stored.files import FILE_ROUTES
from hotseat_operator.gateway.stored.responses import response_routes
from hotseat_operator.gateway.views.metrics import metrics_route, scrape_engines
from hotseat_operator.gateway.views.overview import Gpus, views
from hotseat_operator.gateway.views.page import signing_in
from hotseat_operator.gateway.views.usage import usage_routes
from hotseat_operator.store.database import Database
from hotseat_operator.store.retention import keep_sweeping
from hotseat_shared.http.routes import MODEL_ROUTES
from hotseat_shared.http.sockets import Sockets, allow_many_connections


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
    to_replicas, callers, model_ports = Sockets(sides=2), Callers(keys), ModelPorts(directory)
    app = web.Application(middlewares=[recorder.middleware, signing_in, error_responses, requiring(callers)])
    app.middlewares.extend([model_ports.confine, guarding_store(origins)])
    if origins:
        allow_origins(app, origins)
    if shutdown:
        app.on_response_prepare.append(shutdown.on_response)

    # These end in reverse: the clients' requests, the batches' lines, their usage, and at last the store.
    async with contextlib.AsyncExitStack() as parts:
        client = await parts.enter_async_context(replica_client(to_replicas))
        archive = await parts.enter_async_context(_storing(database)) if database else None
        await parts.enter_async_context(recorder.exporting(database, traces_endpoint))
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
        if database:
            app[DATABASE], app[RUNNER] = database, Runner(database, directory, callers, dispatcher, recorder)
            await parts.enter_async_context(app[RUNNER].running(shutdown))

        relay = Relay(dispatcher, to_replicas)
        scrape = partial(scrape_engines, directory, client) if engine_metrics else None
        app.on_response_prepare.extend([add_id_header, relay.add_limit_headers])
        app.add_routes(web.post(path, relay.handle) for path in MODEL_ROUTES)
        app.add_routes([*FILE_ROUTES, *BATCH_ROUTES, *response_routes(archive)])
        app.add_routes([*views(directory, gpus, recorder.open, warning), *usage_routes(recorder), *routes])
        app.add_routes([metrics_route([recorder.metrics, *collectors], callers, scrape)])
        async with listening(app, host, port, model_ports):
            yield relay.abort


@contextlib.asynccontextmanager
async def _storing(database: Database) -> AsyncIterator[Archive]:
    archive, sweeping = Archive(database), asyncio.create_task(keep_sweeping(database))
    try:
        yield archive
    finally:
        sweeping.cancel()
        await archive.close()
        await database.close()
