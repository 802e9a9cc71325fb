"""The model controller's decisions, which hold in a cluster and under `hotseat up` alike."""

from datetime import UTC, datetime

from msgspec import structs

from hotseat_engine.contract import PROTOCOL, Demand, Problem, Sizing, State
from hotseat_operator.api.gpu_health import Fault, Health
from hotseat_operator.control.runtime import Availability, Defect, Preparation

FAULT = Fault(reason="Lost", message="it is gone", remedy="Reboot.", since=datetime.now(UTC), boot_id="1")
FAULTY = Health(fault=FAULT)
ALWAYS_AWAKE = {"sharing": {"alwaysAwake": True}}


async def test_a_model_is_sized_once_and_its_replicas_are_spread(rig):
    await rig.apply(replicas=2)
    await rig.reconcile()
    assert (rig.places(), len(rig.runtime.sizings)) == ({"m-0": "a", "m-1": "b"}, 1)
    assert rig.status().resolved_revision == "c0ffee"


async def test_a_failed_sizing_stays_in_view_and_waits_for_its_retry(rig):
    rig.runtime.sizing = Sizing(PROTOCOL, problem=Problem("Gated", "no access"))
    await rig.apply()
    await rig.reconcile()
    assert (rig.reason("Scheduled"), len(rig.runtime.sizings), rig.places()) == ("Gated", 1, {})


async def test_an_obstacle_starts_nothing_and_is_looked_at_again_soon(rig):
    rig.runtime.preparation = Preparation(obstacle=Problem("Uninstalled", ""))
    await rig.apply()
    assert (rig.reason("Scheduled"), rig.runtime.sizings) == ("Uninstalled", [])
    assert await rig.controllers.models.reconcile("default/m") == 10


async def test_the_runtime_can_rule_out_gpus(rig):
    rig.runtime.preparation = Preparation(restrict=lambda gpus: [gpu for gpu in gpus if gpu.node == "b"])
    await rig.apply()
    assert rig.places() == {"m-0": "b"}


async def test_scaling_down_keeps_the_replica_that_is_ready(rig):
    await rig.apply(replicas=2)
    await rig.report("m-1")
    await rig.apply(replicas=1)
    assert rig.runtime.stopped == {"m-0": "only 1 replicas are wanted"}


async def test_an_outdated_replica_serves_until_its_successor_is_ready(serving):
    await serving.apply(dtype="float32")
    assert (list(serving.places()), serving.reason("Ready")) == (["m-0", "m-1"], "Ready")
    await serving.report("m-1")
    assert list(serving.places()) == ["m-1"]


async def test_a_change_of_terms_replaces_nothing(serving):
    await serving.apply(sharing={"maxWait": "1s"})
    assert serving.places() == {"m-0": "a"}


async def test_a_replica_leaves_a_cordoned_gpu_once_its_successor_is_ready(serving):
    await serving.cordon("a")
    assert serving.places() == {"m-0": "a", "m-1": "b"}
    await serving.report("m-1")
    assert serving.places() == {"m-1": "b"}


async def test_a_model_whose_only_place_is_cordoned_says_so_and_returns_with_it(serving):
    await serving.cordon("b")
    await serving.cordon("a")
    assert (serving.places(), serving.reason("Scheduled")) == ({}, "GPUOutOfService")
    await serving.cordon("a", unschedulable=False)
    assert serving.places() == {"m-1": "a"}


async def test_a_replica_leaves_a_faulty_gpu_at_once(serving):
    serving.gpus.set_status("a", health=FAULTY)
    await serving.reconcile()
    assert (serving.runtime.stopped, serving.places()) == ({"m-0": "GPU a is out of service"}, {"m-1": "b"})


async def test_an_evicted_replicas_host_memory_is_free_for_its_successor(serving):
    needed = serving.runtime.records["m-0"].bounds.host_memory
    serving.gpus.host_memory = lambda node: needed * 3 // 2
    serving.gpus.set_status("b", node="a")
    await serving.cordon("b")
    serving.gpus.set_status("a", health=FAULTY)
    await serving.cordon("b", unschedulable=False)
    assert serving.places() == {"m-1": "b"}


async def test_a_model_that_no_gpu_could_hold_says_so_while_all_are_cordoned(rig):
    await rig.cordon("a")
    await rig.cordon("b")
    await rig.apply(gpu={"minMemory": "1Gi"})
    assert rig.reason("Scheduled") == "DoesNotFit"


async def test_a_refresh_shows_a_new_report_and_changes_nothing_else(serving):
    before, record = serving.status(), serving.runtime.records["m-0"]
    serving.runtime.defects["m-0"] = Defect("a reconcile would stop it")
    serving.fleet._hear(record, structs.replace(serving.fleet.report("m-0"), state=State.AWAKE))
    await serving.controllers.models.refresh("default/m")
    after = serving.status()
    assert (before.state, after.state) == (State.ASLEEP, State.AWAKE)
    assert (after.conditions, after.sizing, serving.runtime.stopped) == (before.conditions, before.sizing, {})


async def test_an_evicted_replica_with_nowhere_to_go_stays_and_takes_no_requests(serving):
    await serving.cordon("b")
    serving.gpus.set_status("a", health=FAULTY)
    await serving.reconcile()
    assert [(replica.pod, replica.url) for replica in serving.status().replicas] == [("m-0", None)]


async def test_a_replica_leaves_at_once_when_its_gpu_leaves_the_pool(serving):
    serving.gpus.availabilities["a"] = Availability(pooled=False)
    await serving.reconcile()
    assert serving.runtime.stopped == {"m-0": "GPU a has left the pool"}


async def test_a_replica_on_a_draining_node_waits_for_its_successor(serving):
    serving.gpus.availabilities["a"] = Availability(pooled=False, draining=True)
    await serving.reconcile()
    assert serving.places() == {"m-0": "a", "m-1": "b"}


async def test_a_model_waits_for_a_gpu_that_has_just_lost_its_reservation(serving):
    await serving.cordon("b")
    serving.gpus.availabilities["a"] = Availability(pooled=False)
    await serving.reconcile()
    assert serving.reason("Scheduled") == "Reserving"


async def test_on_a_node_that_is_cut_off_only_a_replica_that_does_not_answer_is_replaced(serving):
    await serving.cordon("b")
    await serving.apply("silent")
    await serving.cordon("b", unschedulable=False)
    serving.gpus.availabilities["a"] = Availability(cut_off=True)
    await serving.reconcile()
    assert (serving.places(), serving.places("silent")) == ({"m-0": "a"}, {"silent-2": "b"})


async def test_a_replica_that_its_node_cannot_take_is_replaced_only_if_another_node_can(rig):
    await rig.cordon("b")
    await rig.apply()
    rig.runtime.defects["m-0"] = Defect("node a cannot take it", of_node=True)
    await rig.reconcile()
    assert rig.places() == {"m-0": "a"}
    await rig.cordon("b", unschedulable=False)
    assert rig.places() == {"m-1": "b"}


async def test_an_always_awake_replica_gives_way_only_when_its_successor_asks_to_load(rig):
    await rig.cordon("b")
    await rig.apply(**ALWAYS_AWAKE)
    await rig.report("m-0")
    await rig.apply(dtype="float32", **ALWAYS_AWAKE)
    assert rig.places() == {"m-0": "a", "m-1": "a"}
    await rig.report("m-1", loaded=False, demand=Demand(load=True))
    assert rig.runtime.stopped == {"m-0": "its successor needs its room"}


async def test_an_upgrade_waits_until_the_runtime_allows_it(serving):
    serving.runtime.release, serving.runtime.upgrades_allowed = "second", False
    await serving.reconcile()
    assert (serving.places(), serving.reason("Progressing")) == ({"m-0": "a"}, "UpgradeQueued")


async def test_an_upgrade_keeps_the_commit_and_the_gpu(serving):
    serving.runtime.release = "second"
    await serving.reconcile()
    assert (serving.runtime.sizings[-1].commit, serving.places()) == ("c0ffee", {"m-0": "a", "m-1": "a"})
