"""A health watch that also tells Prometheus how its probes go."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.health.probe import Prober
from hotseat_operator.health.reading import Reading, Sighting
from hotseat_operator.health.watch import HealthWatch

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 60)


class MeasuredWatch(HealthWatch):
    """Owns the registry `metrics`, in which it records the duration and the failures of its probes."""

    def __init__(self, settings: HealthSettings, changed: Callable[[], None]) -> None:
        super().__init__(settings, changed)
        self.metrics = CollectorRegistry()
        self._prober = _MeasuredProber(seconds(settings.probe_timeout), self.metrics)


class _MeasuredProber(Prober):
    def __init__(self, timeout: float, registry: CollectorRegistry) -> None:
        super().__init__(timeout)
        self._seconds = Histogram(
            "hotseat_agent_probe_seconds", "A probe of all GPUs", buckets=_SECONDS, registry=registry
        )
        self._failures = Counter(
            "hotseat_agent_probe_failures", "Probes that could not read the GPUs", registry=registry
        )

    async def probe(self, known: Iterable[Reading] = ()) -> Sighting:
        with self._seconds.time():
            sighting = await super().probe(known)
        self._failures.inc(sighting.node_fault is not None)
        return sighting
