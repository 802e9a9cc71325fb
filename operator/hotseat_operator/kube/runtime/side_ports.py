"""A Pod's ports that no Service leads to: `/metrics`, and the operator's `/healthz`."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

from hotseat_operator.kube.runtime.cache import ObjectCache

_PROBE_PORT = 8081
_DEAD_SECONDS = 20.0


def exporting(
    *collectors: Collector, port: int, host: str | None = None
) -> AbstractAsyncContextManager[None]:
    """Serves these collectors' metrics, and those of the process, inside the `with`."""
    registry = CollectorRegistry()
    for collector in (ProcessCollector(registry=None), *collectors):
        registry.register(collector)
    return _serving("/metrics", make_aiohttp_handler(registry), port, host)


def answering_probes(caches: list[ObjectCache]) -> AbstractAsyncContextManager[None]:
    """The probe fails while a watch is dead, so that kubelet starts the operator again."""

    async def healthz(request: web.Request) -> web.Response:
        if dead := [cache.kind.plural for cache in caches if cache.stale_for > _DEAD_SECONDS]:
            return web.Response(status=503, text=f"the watch of {', '.join(dead)} is dead")
        return web.Response(text="ok")

    return _serving("/healthz", healthz, _PROBE_PORT)


@asynccontextmanager
async def _serving(path: str, handler: Handler, port: int, host: str | None = None) -> AsyncIterator[None]:
    app = web.Application()
    app.router.add_get(path, handler)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
