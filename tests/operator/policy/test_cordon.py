from datetime import UTC, datetime, timedelta

import pytest

from hotseat_operator.api.conditions import Condition
from hotseat_operator.api.gpu_health import Fault, Health, HealthSettings, Unconfirmed
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.policy.cordon import (
    assess,
    breaker,
    eviction,
    keeps_replicas,
    news,
    readiness,
    takes_replicas,
)
from tests.gitops import verdicts

SETTINGS = HealthSettings()
JOINING = Unconfirmed(reason="FabricNotJoined", message="in progress", remedy="Wait.")


def gpu(faulty_at=None, *, unschedulable=False, **health):
    if faulty_at is not None:
        since = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=faulty_at)
        health["fault"] = Fault(
            reason="SensorError", message="power", remedy="Reset it.", since=since, boot_id="1"
        )
    body = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "SharedGPU", "metadata": {"name": "g"}}
    return SharedGPU.model_validate(
        body | {"spec": {"unschedulable": unschedulable}, "status": {"health": Health(**health)}}
    )


def assessed(before, tripped=None, **circumstances):
    found = assess(before, SETTINGS, tripped=tripped, **circumstances)
    status = before.status.model_copy(update={"conditions": [found.healthy, found.cordoned]})
    return before.model_copy(update={"status": status})


@pytest.mark.parametrize(
    ("minutes", "fleet", "trips"),
    [
        ([0, 0], 8, False),
        ([0, 0], 2, False),
        ([0, 1, 2, 5], 8, True),
        ([0, 1, 2, 6], 8, False),
        ([0, 90, 91, 92, 93, 500], 8, True),
        ([0] * 8, 64, False),
    ],
)
def test_the_breaker_opens_for_a_burst_of_faults_in_a_large_share_of_the_fleet(minutes, fleet, trips):
    gpus = [*map(gpu, minutes), *[gpu()] * (fleet - len(minutes))]
    assert bool(breaker(gpus[1], gpus, SETTINGS)) == trips
    assert breaker(gpu(300), [*gpus, gpu(300)], SETTINGS) is None, "a fault of another day is its own"


def test_faults_that_a_person_has_cordoned_do_not_hold_the_breaker_open():
    assert breaker(gpu(0), [gpu(0)] * 4, SETTINGS) == "4 of 4 GPUs turned faulty within 5m"
    assert breaker(gpu(0), [gpu(0), gpu(0, unschedulable=True)] * 2, SETTINGS) is None


@pytest.mark.parametrize(
    ("state", "verdict", "takes", "keeps", "evicts"),
    [
        (assessed(gpu()), "healthy", True, True, False),
        (assessed(gpu(warning="fan")), "degraded", True, True, False),
        (assessed(gpu(unobserved="hung")), "unknown", False, True, False),
        (assessed(gpu(unconfirmed=JOINING)), "unknown", False, True, False),
        (assessed(gpu(), silence="silent"), "unknown", False, True, False),
        (assessed(gpu(unschedulable=True)), "healthy", False, False, False),
        (assessed(gpu(), undead="pod"), "healthy", False, False, False),
        (assessed(gpu(0)), "faulty", False, False, True),
        (assessed(gpu(0), silence="silent"), "unknown", False, False, True),
        (assessed(gpu(0), "open"), "faulty", False, True, False),
        (assessed(gpu(0, unschedulable=True), "open"), "faulty", False, False, True),
        (assessed(assessed(gpu(0)), "open"), "faulty", False, False, True),
    ],
)
def test_a_gpus_state_decides_whether_it_takes_keeps_or_evicts_replicas(state, verdict, takes, keeps, evicts):
    found = (state.verdict, takes_replicas(state), keeps_replicas(state), bool(eviction(state)))
    assert found == (verdict, takes, keeps, evicts)


def test_only_a_change_of_a_condition_is_announced():
    def told(before, tripped=None):
        return [reason for reason, _, _ in news(before, assess(before, SETTINGS, tripped=tripped))]

    assert told(gpu()) == told(assessed(gpu(0))) == []
    assert told(gpu(0)) == ["SensorError", "Cordoned"]
    assert told(gpu(0), "open") == ["SensorError", "BreakerOpen"]


def test_a_cordon_by_hand_says_who_made_it_and_how_it_ends():
    found = assess(gpu(unschedulable=True), SETTINGS, tripped=None)
    assert found.cordoned.message == "an administrator has taken it out of service"
    assert "`hotseat uncordon g`" in found.remedy


def test_the_remedy_for_a_relapse_does_not_promise_a_return():
    fault = gpu(0).fault.model_copy(update={"awaits_person": True, "showing": False})
    remedy = assess(gpu(fault=fault), SETTINGS, tripped=None).remedy
    assert "stays out until you run `hotseat uncordon g`" in remedy
    assert "returns" not in remedy
    assert (
        assess(gpu(0), SETTINGS, tripped=None).remedy == "Reset it. It returns once it has read well for 5m."
    )


@pytest.mark.parametrize(
    ("before", "pooled", "reason", "expected"),
    [
        (gpu(), True, "Reserved", ("Healthy", "Current")),
        (gpu(warning="fan"), True, "Reserved", ("Healthy", "Current")),
        (gpu(unobserved="hung"), True, "Reserved", ("Progressing", "InProgress")),
        (gpu(0), True, "Reserved", ("Degraded", "Failed")),
        (gpu(unschedulable=True), True, "Reserved", ("Suspended", "Current")),
        (gpu(), False, "NodeDrained", ("Suspended", "Current")),
        (gpu(), False, "RuntimeClassMissing", ("Degraded", "Failed")),
        (gpu(), True, "PoolHeld", ("Degraded", "Failed")),
    ],
)
def test_argo_cd_and_flux_judge_a_gpu(before, pooled, reason, expected):
    found, pooled = assess(before, SETTINGS, tripped=None), Condition.of("Pooled", pooled, reason)
    conditions = [each.dump() for each in (found.healthy, found.cordoned, pooled, *readiness(found, pooled))]
    status = {"observedGeneration": 1, "conditions": conditions}
    assert verdicts({"kind": "SharedGPU", "metadata": {"generation": 1}, "status": status}) == expected
