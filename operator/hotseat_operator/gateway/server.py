"""The gateway's HTTP server."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterable

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

from hotseat_operator.gateway.connections import replica_client
from hotseat_operator.gateway.cors import allow_origins
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.errors import MALFORMED, error_responses, screening_expect
from hotseat_operator.gateway.keys import Keys, requiring
from hotseat_operator.gateway.page import signing_in
from hotseat_operator.gateway.record import Recorder, return_id
from hotseat_operator.gateway.relay import Relay
from hotseat_operator.gateway.shutdown import DRAIN_SECONDS, GracefulShutdown
from hotseat_operator.gateway.views import Gpus, views
from hotseat_shared.host import allow_many_connections
from hotseat_shared.routes import MODEL_ROUTES

log = logging.getLogger(__name__)
# aiohttp's log of a malformed request is dropped, because it quotes the line at fault, which may hold a key.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], MALFORMED)))


@contextlib.asynccontextmanager
async def gateway(
    directory: Directory,
    host: str,
    port: int,
    *,
    keys: Keys | None = None,
    engine_key: str | None = None,
    origins: Collection[str] = (),
    gpus: Gpus = list,
    recorder: Recorder | None = None,
    shutdown: GracefulShutdown | None = None,
    routes: Iterable[web.RouteDef] = (),
    collectors: Iterable[Collector] = (),
) -> AsyncIterator[Callable[[], None]]:
    """Serves inside the `with`, and drains on the way out. It yields a function that aborts all requests.

    `origins` are those whose web pages may call it, as `parse_origin` spells them.
    """
    allow_many_connections()
    recorder = recorder or Recorder()
    async with replica_client() as client:
        relay = Relay(directory, client, recorder, keyed=keys is not None, engine_key=engine_key)
        app = _application(recorder, keys, collectors)
        app.add_routes(web.post(path, relay.handle) for path in MODEL_ROUTES)
        app.add_routes([*views(directory, gpus, recorder.open), *routes])
        if origins:
            allow_origins(app, origins)
        if shutdown:
            app.on_response_prepare.append(shutdown.on_response)
        runner = web.AppRunner(
            app, logger=log, access_log=None, handler_cancellation=True, shutdown_timeout=DRAIN_SECONDS
        )
        await runner.setup()
        assert runner.server is not None
        runner.server.request_handler = screening_expect(runner.server.request_handler)
        try:
            await web.TCPSite(runner, host or None, port, backlog=2048).start()
            yield relay.abort
        finally:
            await runner.cleanup()


def _application(recorder: Recorder, keys: Keys | None, collectors: Iterable[Collector]) -> web.Application:
    registry = CollectorRegistry()
    own: list[Collector] = [ProcessCollector(registry=None), recorder.metrics]
    for collector in (*own, *collectors):
        registry.register(collector)
    app = web.Application(middlewares=[recorder.middleware, signing_in, error_responses, requiring(keys)])
    app.on_response_prepare.append(return_id)
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    return app
