"""What the collectors make of the two resources."""

from prometheus_client import CollectorRegistry

from hotseat_engine.contract import Demand, Report, State
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.metrics import GpuMetrics, ModelMetrics
from hotseat_operator.api.views.overview import GpuOverview
from tests.operator.resources import manifest


def values(collector):
    registry = CollectorRegistry()
    registry.register(collector)
    samples = (sample for family in registry.collect() for sample in family.samples)
    return {(each.name.removeprefix("hotseat_"), *each.labels.values()): each.value for each in samples}


def test_a_gpu_has_its_capacity_bookings_and_turns():
    bookings = [{"replica": "a/m-0", "bytes": 70}, {"replica": "b/m-0", "bytes": 5}]
    facts = {"uuid": "", "product": "", "health": "healthy", "cordoned": False}
    gpu = GpuOverview(name="g", capacity_bytes=100, transitions=9, bookings=bookings, **facts)
    assert values(GpuMetrics(lambda: [gpu])) == {
        ("gpu_capacity_bytes", "g"): 100,
        ("gpu_booked_bytes", "g"): 75,
        ("replica_booked_bytes", "g", "a/m-0"): 70,
        ("replica_booked_bytes", "g", "b/m-0"): 5,
        ("gpu_turns_total", "g"): 9,
    }


def test_a_models_states_and_queues_come_from_reports_where_there_are_any():
    replicas = [{"pod": pod, "gpus": ["g"], "state": "Awake", "requests": 1} for pod in ("x", "y", "z")]
    conditions = [{"type": "Ready", "status": "False", "reason": "Loading"}]
    adapters = [{"name": name, "state": "Ready"} for name in ("p", "q")]
    status = {"replicas": replicas, "conditions": conditions, "adapters": adapters}
    model = ModelDeployment.model_validate(manifest("m", "a", replicas=4) | {"status": status})
    reports = {"a/z": Report(1, "", State.ASLEEP, demand=Demand(requests=6))}
    assert values(ModelMetrics(lambda: [model], reports.get)) == {
        ("model_condition", "a/m", "Ready", "Loading"): 0,
        ("model_desired_replicas", "a/m"): 4,
        ("model_replicas", "a/m", "Awake"): 2,
        ("model_replicas", "a/m", "Asleep"): 1,
        ("model_adapters", "a/m", "Ready"): 2,
        ("model_open_requests", "a/m"): 8,
        ("model_waiting_requests", "a/m"): 6,
    }
