"""Default pools for KV yield, so that whatever could run without them still does."""

from dataclasses import replace

import pytest
from msgspec import structs

from hotseat_engine.contract import PROTOCOL, ModelSize, Problem, Sizing
from hotseat_operator.control import reclaimer
from hotseat_operator.control.runtime import Defect, Preparation
from hotseat_operator.policy.placement.host_pool import Budget, Ceiling, Shortage
from tests.operator.control.memory_runtime import FOOTPRINT, Rig

GiB = 2**30
# What a replica needs of host memory without a pool, and its default pool.
NEEDS, POOL = 2 * GiB + FOOTPRINT.weights, GiB // 4


def unschedulable(requested):
    return Shortage(
        "NoHostMemory", "Insufficient memory", missing={Budget("node", "a"): 0}, requested=requested
    )


def sized(pool, *, yields=True):
    footprint = structs.replace(FOOTPRINT, host_kv=pool)
    return Sizing(
        PROTOCOL, size=ModelSize("llama", "bfloat16", None, footprint, footprint, host_kv_yields=yields)
    )


@pytest.fixture
async def rig(monkeypatch):
    """One GPU, on a node of unknown size."""
    monkeypatch.setattr(reclaimer, "SETTLE_SECONDS", 0)
    async with Rig.running("a") as rig:
        rig.runtime.sizing = sized(POOL)
        yield rig


def give_node(rig, size):
    rig.gpus.host_memory = lambda node: int(size)
    rig.pool.invalidate(["a"])


def give_quota(rig, size):
    """A quota that the operator cannot read. As in a cluster, it counts a replica until that has ended."""
    start = rig.runtime.start

    async def start_within_quota(model, model_size, placement, *, displaces):
        used = sum(each.bounds.host_memory for each in rig.runtime.records.values())
        if (missing := used + NEEDS + placement.footprint.host_kv - int(size)) > 0:
            return Shortage("PodRefused", "exceeded quota", missing={Budget("namespace", "default"): missing})
        return await start(model, model_size, placement, displaces=displaces)

    rig.runtime.start = start_within_quota


def pools(rig):
    return {name: each.bounds.pool for name, each in rig.runtime.records.items()}


def schedule(rig, room):
    """Does what a scheduler would on a node where other workloads leave this much."""
    waiting = [each for each in rig.runtime.records.values() if not rig.fleet.report(each.name)]
    room -= sum(each.bounds.host_memory for each in rig.runtime.records.values() if each not in waiting)
    # It takes the newest first, which is the worst for a successor.
    for record in reversed(waiting):
        # The podTemplate of a model with this name asks for far more than any node has.
        requested = 1000 * GiB if record.name.startswith("typo") else record.bounds.host_memory
        fits = requested <= room
        room -= requested * fits
        rig.runtime.put(replace(record, trouble=None if fits else unschedulable(requested)))


async def settle(rig, room=float("inf")):
    """Lets replicas start and end until nothing changes. Returns the reasons that `Ready` gave meanwhile."""
    reasons = set()
    for _ in range(12):
        schedule(rig, room)
        await rig.reconcile()
        reasons |= {
            (key.partition("/")[2], rig.reason("Ready", key.partition("/")[2]))
            for key in rig.admission.models
        }
        for record in list(rig.runtime.records.values()):
            if record.leaving:
                rig.runtime.end(record.name)
        schedule(rig, room)
        for record in list(rig.runtime.records.values()):
            if not record.trouble and not rig.fleet.report(record.name):
                await rig.report(record.name)
    before = pools(rig)
    await rig.reconcile()
    assert pools(rig) == before and not any(each.leaving for each in rig.runtime.records.values())
    return reasons


async def serve(rig, *names, room=float("inf"), **spec):
    reasons = set()
    if rig.runtime.room is not None:
        rig.runtime.room = room
    for name in names:
        await rig.apply(name, **spec)
        reasons |= await settle(rig, room)
    return reasons


def all_ready(rig):
    names = (key.partition("/")[2] for key in rig.admission.models)
    return all(
        (rig.reason("Ready", name), rig.reason("Progressing", name)) == ("Ready", "Complete")
        for name in names
    )


async def test_a_replica_gets_its_whole_pool_where_there_is_room(rig):
    give_node(rig, 3 * NEEDS)
    await serve(rig, "m")
    assert (pools(rig), rig.runtime.announced) == ({"m-0": POOL}, ["Placed"])


async def test_a_lowered_pool_is_announced_and_replaces_nothing(rig):
    rig.runtime.ceilings = [Ceiling(POOL, "a limit")]
    await serve(rig, "m")
    rig.runtime.ceilings = []
    await settle(rig)
    assert (pools(rig), rig.runtime.announced) == ({"m-0": POOL // 2}, ["Placed", "PoolLowered"])


@pytest.mark.parametrize("limit", ["node", "quota", "scheduler"])
@pytest.mark.parametrize("models", ["x", "xy", "xyz"])
async def test_models_that_fit_only_without_pools_all_run(rig, limit, models):
    room = len(models) * NEEDS
    {"node": give_node, "quota": give_quota, "scheduler": lambda *_: None}[limit](rig, room)
    reasons = await serve(rig, *models, room=room if limit == "scheduler" else float("inf"))
    assert all_ready(rig) and set(pools(rig).values()) == {0}
    # A gateway holds requests for these reasons, and would refuse them for any other.
    assert {reason for name, reason in reasons if name == "x"} <= {"Ready", "Starting", "MakingRoom"}


async def test_a_pool_leaves_the_room_for_a_later_model_of_the_same_size(rig):
    give_node(rig, 2 * NEEDS + POOL)
    await serve(rig, "x", "y")
    assert all_ready(rig) and rig.runtime.stopped == {} and pools(rig)["x-0"] > 0


async def test_a_replica_serves_until_its_successor_is_ready_where_both_fit(rig):
    give_node(rig, 3 * NEEDS)
    await serve(rig, "small")
    rig.runtime.sizing = sized(NEEDS, yields=False)
    reasons = await serve(rig, "large")
    assert {reason for name, reason in reasons if name == "small"} == {"Ready"}
    assert all_ready(rig) and pools(rig) == {"small-1": 0, "large-2": 0}


@pytest.mark.parametrize("give", [give_node, give_quota])
async def test_no_pool_is_taken_for_a_model_that_would_not_fit_anyway(rig, give):
    give(rig, 1.9 * NEEDS)
    await serve(rig, "x", "y")
    assert (pools(rig), rig.runtime.stopped) == ({"x-0": POOL}, {})
    assert rig.reason("Scheduled", "y") in ("NoHostMemory", "PodRefused")


async def test_a_model_that_the_scheduler_never_takes_does_not_push_another_out(rig):
    await serve(rig, "x", "y", room=1.9 * NEEDS)
    assert (rig.reason("Ready", "x"), rig.reason("Ready", "y")) == ("Ready", "NoHostMemory")
    assert pools(rig)["x-0"] == POOL


async def test_a_pod_that_asks_for_more_than_its_node_has_costs_its_neighbours_nothing(rig):
    await serve(rig, "x", "y", "z", "typo", room=5 * NEEDS)
    assert [pools(rig).get(name) for name in ("x-0", "y-1", "z-2")] == [POOL] * 3
    assert rig.reason("Ready", "typo") == "NoHostMemory"


async def test_no_pool_is_taken_where_other_workloads_would_keep_the_model_out_anyway(rig):
    await serve(rig, "x")
    give_node(rig, 2 * NEEDS)
    await serve(rig, "y", room=1.9 * NEEDS)
    assert pools(rig)["x-0"] == POOL and rig.reason("Ready", "y") == "NoHostMemory"


@pytest.mark.parametrize("limit", ["node", "scheduler"])
async def test_no_replica_leaves_first_on_a_node_whose_other_workloads_cannot_be_seen(rig, limit):
    rig.runtime.room = None
    await serve(rig, "x")
    if limit == "node":
        give_node(rig, 2 * NEEDS)
    await serve(rig, "y", room=1.9 * NEEDS)
    assert pools(rig)["x-0"] == POOL and rig.reason("Ready", "y") == "NoHostMemory"


@pytest.mark.parametrize("hindrance", ["obstacle", "refusal"])
async def test_a_replica_that_can_have_no_successor_is_spared_and_holds_nobody_up(rig, hindrance):
    give_quota(rig, 3 * NEEDS + 1.5 * POOL)
    await serve(rig, "x", "y")
    start, problem = rig.runtime.start, Problem("Refused", "no")

    async def prepare(model):
        return Preparation(problem if (model.metadata.name, hindrance) == ("x", "obstacle") else None)

    async def start_others(model, *arguments, **options):
        return problem if model.metadata.name == "x" else await start(model, *arguments, **options)

    rig.runtime.prepare, rig.runtime.start = prepare, start_others
    await serve(rig, "z")
    assert [rig.reason("Ready", name) for name in "xyz"] == ["Ready"] * 3
    assert list(rig.runtime.stopped) == ["y-1"]


async def test_a_namespace_waits_only_until_the_successor_exists(rig):
    give_quota(rig, 4 * NEEDS)
    await serve(rig, "x")
    rig.runtime.sizing = sized(2 * NEEDS, yields=False)
    await rig.apply("large")
    await rig.reconcile()
    assert pools(rig) == {"x-0": POOL, "x-1": 0}
    rig.runtime.sizing = sized(0)
    await rig.apply("small")
    assert "small-2" in pools(rig)


async def test_a_replica_is_not_stopped_if_a_lowered_quota_would_refuse_its_successor(rig):
    rig.runtime.sizing = sized(2 * NEEDS)
    await serve(rig, "x", "y")
    give_quota(rig, 3 * NEEDS)
    await serve(rig, "z")
    assert (rig.reason("Ready", "x"), rig.reason("Ready", "y")) == ("Ready", "Ready")


async def test_a_size_that_the_user_gave_stands(rig):
    give_node(rig, 2 * NEEDS + POOL)
    rig.runtime.sizing = sized(POOL, yields=False)
    await serve(rig, "x", "y")
    assert (rig.reason("Scheduled", "y"), rig.runtime.stopped) == ("NoHostMemory", {})


@pytest.mark.parametrize(("spare", "pooled"), [(0, 0), (POOL, 3), (6 * POOL, 3)])
async def test_an_upgrade_with_room_for_one_more_replica_replaces_each_once_and_drops_none(
    rig, spare, pooled
):
    give_node(rig, 4 * NEEDS + spare)
    rig.runtime.sizing = sized(0, yields=False)
    await serve(rig, *"xyz")
    rig.runtime.release, rig.runtime.sizing = "second", sized(POOL)
    reasons = await settle(rig)
    assert {reason for _, reason in reasons} == {"Ready"}
    assert all_ready(rig) and sorted(rig.runtime.stopped) == ["x-0", "y-1", "z-2"]
    assert sum(map(bool, pools(rig).values())) == pooled


@pytest.mark.parametrize("limit", ["node", "scheduler"])
async def test_a_changed_model_whose_own_pool_is_in_the_way_gives_it_up(rig, limit):
    await serve(rig, "m")
    if limit == "node":
        give_node(rig, 2 * NEEDS)
    await serve(rig, "m", room=2 * NEEDS, dtype="float32")
    assert all_ready(rig) and "m-0" not in pools(rig)


@pytest.mark.parametrize("up", [False, True])
async def test_a_replica_that_ran_out_of_memory_is_replaced_by_one_without_a_pool(rig, up):
    await serve(rig, "m")
    rig.runtime.defects["m-0"] = Defect("it was OOMKilled", of_pool=True)
    rig.runtime.put(replace(rig.runtime.records["m-0"], up=up))
    await rig.reconcile()
    # One that serves again does so until its successor is ready.
    assert pools(rig) == {"m-0": POOL, "m-1": 0} and ("m-0" in rig.runtime.stopped) != up
    await settle(rig)
    assert pools(rig) == {"m-1": 0}


async def test_a_refusal_is_not_believed_while_a_replica_is_leaving(rig):
    await serve(rig, "x", "y")
    await rig.apply("y", replicas=0)
    await rig.apply("z")
    rig.runtime.put(replace(rig.runtime.records["z-2"], trouble=unschedulable(NEEDS + POOL)))
    await rig.reconcile()
    assert list(rig.runtime.stopped) == ["y-1"]


async def test_a_replica_on_a_cordoned_gpu_serves_on_while_a_pool_makes_room_for_it_elsewhere():
    async with Rig.running("a", "b") as rig:
        rig.runtime.sizing = sized(POOL)
        await serve(rig, "x", "y")
        rig.gpus.host_memory = lambda node: 2 * NEEDS if node == "b" else None
        rig.pool.invalidate("ab")
        await rig.cordon("a")
        reasons = await settle(rig)
        assert {reason for name, reason in reasons if name == "x"} == {"Ready"}
        assert all_ready(rig) and list(rig.places("x").values()) == ["b"]
