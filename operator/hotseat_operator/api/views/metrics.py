"""The GPUs and models as Prometheus metrics. The operator and `hotseat up` export the same ones."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hotseat_engine.contract import Report, State
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.overview import GpuOverview, replica_name


class GpuMetrics(Collector):
    """Who holds how much of each GPU, and how often it changes hands."""

    def __init__(self, gpus: Callable[[], Iterable[GpuOverview]]) -> None:
        self._gpus = gpus

    def collect(self) -> Iterator[Metric]:
        capacity = GaugeMetricFamily("hotseat_gpu_capacity_bytes", "What is dealt out", labels=["gpu"])
        booked = GaugeMetricFamily("hotseat_gpu_booked_bytes", "The sum of its bookings", labels=["gpu"])
        bookings = GaugeMetricFamily(
            "hotseat_replica_booked_bytes", "A replica's booking", labels=["gpu", "replica"]
        )
        turns = CounterMetricFamily("hotseat_gpu_turns", "Turns begun on it", labels=["gpu"])
        for gpu in self._gpus():
            capacity.add_metric([gpu.name], gpu.capacity_bytes)
            booked.add_metric([gpu.name], sum(booking.bytes for booking in gpu.bookings))
            turns.add_metric([gpu.name], gpu.transitions)
            for booking in gpu.bookings:
                bookings.add_metric([gpu.name, booking.replica], booking.bytes)
        yield from (capacity, booked, bookings, turns)


class ModelMetrics(Collector):
    """Each model's conditions, replicas, adapters and requests.

    `report` gives a replica's latest report, because the status is not written for every request.
    """

    def __init__(
        self,
        models: Callable[[], Iterable[ModelDeployment]],
        report: Callable[[str], Report | None] = lambda replica: None,
    ) -> None:
        self._models = models
        self._report = report

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"hotseat_model_{name}", meaning, labels=["model", *labels])

        conditions = gauge("condition", "1 while the condition holds", "condition", "reason")
        wanted = gauge("desired_replicas", "Its spec.replicas, or what autoscaling has decided")
        states = gauge("replicas", "Its replicas in each state that has any", "state")
        adapters = gauge("adapters", "Its adapters in each state that has any", "state")
        requests = gauge("open_requests", "Requests at its replicas, running or waiting")
        waiting = gauge("waiting_requests", "Requests at those of its replicas that are not awake")
        for model in self._models():
            for condition in model.status.conditions:
                conditions.add_metric([model.key, condition.type, condition.reason], condition.holds)
            replicas = list(self._replicas(model))
            for state, count in Counter(state for state, _ in replicas).items():
                states.add_metric([model.key, state], count)
            for state, count in Counter(adapter.state for adapter in model.status.adapters).items():
                adapters.add_metric([model.key, state], count)
            decided = model.status.desired_replicas
            wanted.add_metric([model.key], model.spec.replicas if decided is None else decided)
            requests.add_metric([model.key], sum(count for _, count in replicas))
            waiting.add_metric([model.key], sum(count for state, count in replicas if state != State.AWAKE))
        yield from (conditions, wanted, states, adapters, requests, waiting)

    def _replicas(self, model: ModelDeployment) -> Iterator[tuple[str, int]]:
        """Yields each replica's state, and how many requests it has open."""
        for replica in model.status.replicas:
            report = self._report(replica_name(model.metadata.namespace, replica))
            yield (report.state, report.demand.requests) if report else (replica.state, replica.requests)
