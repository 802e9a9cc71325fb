"""The GPUs' health as Prometheus metrics. The operator and `hotseat up` export the same ones."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hotseat_operator.api.conditions import holds
from hotseat_operator.api.gpu_health import Health
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.policy.cordon import BREAKER_OPEN, has_reason

_LABELS = ["gpu", "node", "uuid"]


class HealthMetrics(Collector):
    """Reads the GPUs' health at each scrape, and so keeps no values of its own."""

    def __init__(
        self,
        gpus: Callable[[], Iterable[SharedGPU]],
        node_faults: Callable[[], dict[str, str | None]],
    ) -> None:
        self._gpus = gpus
        self._node_faults = node_faults

    def collect(self) -> Iterator[Metric]:
        gpus = list(self._gpus())
        verdicts = GaugeMetricFamily("hotseat_gpu_health", "1 for its verdict", labels=[*_LABELS, "verdict"])
        cordoned = GaugeMetricFamily("hotseat_gpu_cordoned", "Whether it is cordoned", labels=_LABELS)
        faults = CounterMetricFamily("hotseat_gpu_faults", "Times that it turned faulty", labels=_LABELS)
        stuck = GaugeMetricFamily("hotseat_gpu_needs_person", "It will not return by itself", labels=_LABELS)
        for gpu in gpus:
            labels = [gpu.metadata.name, gpu.status.node, gpu.status.uuid]
            health = gpu.status.health or Health()
            for verdict in ("healthy", "degraded", "faulty", "unknown"):
                verdicts.add_metric([*labels, verdict], verdict == gpu.verdict)
            cordoned.add_metric(labels, holds(gpu.status.conditions, "Cordoned"))
            faults.add_metric(labels, health.faults)
            stuck.add_metric(
                labels, bool(health.fault and (health.fault.awaits_reset or health.fault.awaits_person))
            )
        nodes = GaugeMetricFamily("hotseat_node_gpu_fault", "Its GPUs cannot be read", labels=["node"])
        for node, fault in self._node_faults().items():
            nodes.add_metric([node], fault is not None)
        tripped = any(has_reason(gpu, BREAKER_OPEN) for gpu in gpus)
        yield from (verdicts, cordoned, faults, stuck, nodes)
        yield GaugeMetricFamily("hotseat_breaker_open", "Models are not moved off faulty GPUs", tripped)
