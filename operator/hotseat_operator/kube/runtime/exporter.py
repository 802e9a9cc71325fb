"""A Pod's `/metrics`."""

from contextlib import AbstractAsyncContextManager

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

from hotseat_operator.kube.runtime.side_port import answering


def exporting(
    *collectors: Collector, port: int, host: str | None = None
) -> AbstractAsyncContextManager[None]:
    """Serves these collectors' metrics, and those of the process, inside the `with`."""
    registry = CollectorRegistry()
    for collector in (ProcessCollector(registry=None), *collectors):
        registry.register(collector)
    return answering("/metrics", make_aiohttp_handler(registry), port, host)
