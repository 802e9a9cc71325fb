"""What people, Argo CD and Flux read in a model's status."""

import pytest

from hotseat_engine.contract import Demand
from hotseat_operator.api.views.overview import ModelOverview
from hotseat_operator.control.runtime import Availability
from hotseat_operator.policy.lifecycle import progress
from tests.gitops import argo_cd, verdicts
from tests.operator.control.memory_runtime import FOOTPRINT
from tests.operator.control.test_fallback import break_spec


def stored(rig):
    body = rig.admission.models["default/m"].dump()
    body["metadata"]["generation"] = body["status"]["observedGeneration"] = 1
    return body


def overview(rig):
    return ModelOverview.of(rig.admission.models["default/m"])


async def test_argo_cd_and_flux_follow_a_model_through_a_good_change_and_a_bad_one(rig):
    await rig.apply()
    assert verdicts(stored(rig)) == ("Progressing", "InProgress")
    await rig.report("m-0")
    assert verdicts(stored(rig)) == ("Healthy", "Current")
    assert verdicts(stored(rig) | {"metadata": {"generation": 2}}) == ("Progressing", "InProgress")
    await rig.apply(dtype="float32")
    assert (rig.reason("Ready"), *verdicts(stored(rig))) == ("Ready", "Progressing", "InProgress")
    await break_spec(rig)
    assert (rig.reason("Ready"), *verdicts(stored(rig))) == ("Ready", "Degraded", "Failed")
    assert "--nope (the last working revision is kept)" in argo_cd(stored(rig))[1]
    assert (overview(rig).ready, overview(rig).rollout, overview(rig).reason) == (
        True,
        "Stuck",
        "InvalidArguments",
    )
    await rig.apply(replicas=0)
    assert argo_cd(stored(rig))[0] == "Suspended"


async def test_a_model_that_has_never_worked_is_blocked_and_not_stuck(rig):
    await break_spec(rig)
    assert (rig.status().rollout, *verdicts(stored(rig))) == ("Blocked", "Degraded", "Failed")


async def test_a_change_that_makes_no_progress_is_stuck_after_the_deadline(serving, monkeypatch):
    await serving.apply(dtype="float32")
    with monkeypatch.context() as later:
        later.setattr(progress, "timestamp", lambda: "2100-01-01T00:00:00Z")
        await serving.reconcile()
    await serving.reconcile()
    assert (serving.status().rollout, serving.status().reason) == ("Stuck", "ProgressDeadlineExceeded")
    await serving.report("m-1", loaded=False)
    assert serving.status().rollout == "Progressing"


@pytest.mark.parametrize("pooled", [True, False], ids=["cordoned", "drained"])
async def test_a_model_that_fits_only_on_a_drained_node_says_so_and_has_not_failed(rig, pooled):
    rig.gpus.set_status("b", capacity_bytes=10)
    rig.gpus.availabilities["a"] = Availability(pooled=pooled, draining=True)
    await rig.apply()
    assert (rig.reason("Ready"), verdicts(stored(rig))[1]) == ("NodeDrained", "InProgress")
    assert "kubectl uncordon a" in rig.status().message


async def test_a_min_memory_that_no_request_could_use_is_said_to_be_lowered(rig):
    asked = FOOTPRINT.maximum + 1
    rig.gpus.set_status("a", capacity_bytes=asked)
    await rig.apply(gpu={"minMemory": asked})
    await rig.report("m-0")
    assert "gpu.minMemory of model m is lowered" in overview(rig).note
    assert "MinMemoryLowered" in rig.runtime.announced
    await rig.apply(gpu={"minMemory": asked - 1})
    await rig.report("m-1")
    assert overview(rig).note is None


async def test_a_replica_that_is_leaving_is_shown_until_its_requests_have_ended(serving):
    await serving.report("m-0", demand=Demand(requests=1))
    await serving.apply(replicas=0)
    await serving.reconcile()
    shown = [(each.pod, each.requests, each.draining, each.url) for each in overview(serving).replicas]
    assert (shown, serving.status().replicas) == ([("m-0", 1, True, None)], [])
    await serving.report("m-0")
    assert overview(serving).replicas == []
