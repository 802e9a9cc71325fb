"""The gateway's /metrics. Under `hotseat up` it has the engines' series too."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from hotseat_operator.api.views.overview import replica_name
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.keys import CALLER, Callers

# An engine that takes longer is left out of that scrape.
_SCRAPE = aiohttp.ClientTimeout(total=3)


@dataclass(eq=False)
class _Collected(Collector):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def metrics_route(
    collectors: Iterable[Collector], callers: Callers, scrape: Callable[[], Awaitable[list[Metric]]] | None
) -> web.RouteDef:
    own = [ProcessCollector(registry=None), *collectors]

    async def metrics(request: web.Request) -> web.StreamResponse:
        scraped = await scrape() if scrape else []
        families = _merged([*(metric for collector in own for metric in collector.collect()), *scraped])
        # A limited key sees only its own usage, and must not see more by sending no key.
        caller = request.get(CALLER)
        if caller.limited if caller else callers.any_limited():
            for family in families:
                family.samples = [
                    sample
                    for sample in family.samples
                    if sample.labels.get("key") in (None, caller and caller.name)
                ]
        registry = CollectorRegistry(auto_describe=True)
        registry.register(_Collected(families))
        return await make_aiohttp_handler(registry)(request)

    return web.get("/metrics", metrics)


async def scrape_engines(directory: Directory, client: aiohttp.ClientSession) -> list[Metric]:
    """Every replica's series, each with the labels `model` and `replica`."""

    async def scrape(url: str, labels: dict[str, str]) -> list[Metric]:
        try:
            async with client.get(f"{url}/metrics", timeout=_SCRAPE, raise_for_status=True) as answer:
                text = await answer.text()
            return await asyncio.to_thread(list, _labelled(text, labels))
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return []

    scrapes = [
        scrape(replica.url, {"model": model.key, "replica": replica_name(model.metadata.namespace, replica)})
        for model in directory.models.values()
        for replica in model.status.replicas
        if replica.url
    ]
    return [metric for metrics in await asyncio.gather(*scrapes) for metric in metrics]


def _labelled(text: str, labels: dict[str, str]) -> Iterator[Metric]:
    for family in text_string_to_metric_families(text):
        # The text format has a counter's time of creation as a gauge, whose name OpenMetrics would refuse.
        if not family.name.endswith("_created"):
            family.samples = [sample._replace(labels=sample.labels | labels) for sample in family.samples]
            yield family


def _merged(metrics: Iterable[Metric]) -> list[Metric]:
    """A scrape may name each family only once."""
    families: dict[str, Metric] = {}
    for metric in metrics:
        blank = Metric(metric.name, metric.documentation, metric.type)
        families.setdefault(metric.name, blank).samples += metric.samples
    return list(families.values())
