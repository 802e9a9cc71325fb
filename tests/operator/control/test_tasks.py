"""Models that hold no KV, and vision models, whose tower is left out where it has no room."""

from dataclasses import replace

import pytest
from msgspec import structs

from hotseat_engine.contract import (
    PROTOCOL,
    TEXT_ONLY,
    TEXT_ONLY_VARIABLE,
    Footprint,
    ModelSize,
    Problem,
    Report,
    Sizing,
    State,
)
from hotseat_operator.api.conditions import find
from hotseat_operator.api.engine_flags import serve_flags, serve_variables
from hotseat_operator.control import reclaimer
from hotseat_operator.kube.pods.builders import sizing_pod
from hotseat_operator.policy.lifecycle.status import ReplicaFacts, summarize
from hotseat_operator.policy.placement.choice import host_memory, place
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.host_pool import Budget, Ceiling, Shortage
from tests.operator.kube.pods.test_builders import SETTINGS
from tests.operator.resources import model

GiB, MiB = 2**30, 2**20
# 17Gi and a little, and 1Gi more for each 8,192 tokens.
TEXT = Footprint(GiB, 0, 16 * GiB, 2 * MiB, 16, 2 * MiB, max_model_len=131072, max_num_seqs=8)
RELEASED = ModelSize("qwen3_vl", "bfloat16", None, TEXT, TEXT)
TOWER = structs.replace(TEXT, weights=18 * GiB)
VISION = structs.replace(
    RELEASED, cpu=TOWER, cuda=TOWER, image_memory=GiB, text_only=structs.replace(RELEASED, image_memory=0)
)
NO_KV = Footprint(GiB, GiB, GiB, 0, 16, 2 * MiB, max_model_len=512, max_num_seqs=128)
EMBEDDER = ModelSize("bert", "float32", None, NO_KV, NO_KV, host_kv_yields=True, task="embed", image_memory=0)


def gpu(gibibytes, name="a", **fields):
    return GpuLoad(name, "cuda", int(gibibytes * GiB), {}, **fields)


def sized_for(length, size):
    text_only = size.text_only and sized_for(length, size.text_only)
    return structs.replace(size, cuda=structs.replace(size.cuda, max_model_len=length), text_only=text_only)


def test_a_model_without_kv_takes_its_weights_and_activations_and_no_pool():
    placement = place(model(), EMBEDDER, [gpu(3, free_host_memory=3 * GiB)])
    assert (placement.floor, placement.usual, placement.footprint) == (3 * GiB, 3 * GiB, NO_KV)
    assert host_memory(model().spec, placement, "cuda") == 3 * GiB
    assert "needs 3Gi on a GPU; the largest has 2Gi. Use a" in place(model(), EMBEDDER, [gpu(2)]).message


@pytest.mark.parametrize(
    ("spec", "gibibytes", "cause"),
    [
        pytest.param({}, 80, "", id="room for all"),
        pytest.param({}, 24, "", id="an ample length remains"),
        pytest.param({}, 22, "from 22912 to 6528 tokens. For images, set maxModelLen to 6528", id="length"),
        pytest.param({"maxModelLen": 6528}, 22, "", id="as that advises"),
        pytest.param({}, 18, "no room for its vision tower. For images, use a GPU", id="no room"),
        pytest.param({"maxModelLen": 32768}, 22, "For images, lower maxModelLen", id="a given length"),
        pytest.param({"gpu": {"maxMemory": "18Gi"}}, 80, "raise gpu.maxMemory", id="a cap"),
    ],
)
def test_a_tower_is_left_out_only_where_the_model_would_lose_too_much(spec, gibibytes, cause):
    length = spec.get("maxModelLen", TEXT.max_model_len)
    placement, before = (
        place(model(**spec), sized_for(length, size), [gpu(gibibytes)]) for size in (VISION, RELEASED)
    )
    assert cause in placement.text_only
    assert (bool(placement.text_only), placement.footprint == before.footprint) == (bool(cause), bool(cause))
    more = host_memory(model().spec, placement, "cuda") - host_memory(model().spec, before, "cuda")
    assert more == (0 if cause else 3 * GiB), "the tower's weights, and the memory for images"
    assert list(serve_variables(VISION, placement.text_only).values()) == [placement.text_only] * bool(cause)


def test_a_gpu_with_room_for_the_tower_is_preferred_to_one_with_a_longer_length():
    assert place(model(), VISION, [gpu(22, "text"), gpu(23, "images")]).gpu == "images"


def test_a_size_of_an_earlier_release_keeps_a_later_engine_to_text():
    assert "an earlier release" in serve_variables(RELEASED, "")[TEXT_ONLY_VARIABLE]


def test_text_only_hides_no_other_cause_of_being_degraded():
    def reason(**facts):
        report = Report(PROTOCOL, "i", State.AWAKE, loaded=True, problem=Problem(TEXT_ONLY, ""))
        status = summarize(model(), [ReplicaFacts("r", ("a",), "url", report, 1, **facts)], unplaced=None)
        return find(status.conditions, "Degraded").reason

    assert [reason(), reason(lateness=Problem("MaxWaitMissed", ""))] == [TEXT_ONLY, "MaxWaitMissed"]


async def start(rig, size, gibibytes=80):
    for name in "ab":
        rig.gpus.set_status(name, capacity_bytes=gibibytes * GiB)
    rig.runtime.sizing = Sizing(PROTOCOL, size=size)
    await rig.apply()


async def upgrade(rig):
    """The first replica reports the length that it was placed with, and then a new release comes."""
    fitted = place(model(), RELEASED, rig.pool.loads()).footprint
    report = Report(PROTOCOL, "i", State.ASLEEP, footprint=fitted, loaded=True)
    rig.fleet._hear(rig.runtime.records["m-0"], report)
    await rig.reconcile()
    rig.runtime.release, rig.runtime.sizing = "second", Sizing(PROTOCOL, size=VISION)
    await rig.reconcile()
    return rig.runtime.records["m-1"].bounds


@pytest.mark.parametrize(
    ("size", "shown"),
    [(EMBEDDER, ("embed", False)), (VISION, ("generate", True)), (RELEASED, ("generate", False))],
)
async def test_the_status_has_the_task(rig, size, shown):
    await start(rig, size)
    assert (rig.status().task, rig.status().images) == shown


async def test_the_task_changes_only_when_a_replica_of_the_new_spec_serves(rig):
    await start(rig, RELEASED)
    await rig.report("m-0")
    rig.runtime.sizing = Sizing(PROTOCOL, size=EMBEDDER)
    await rig.apply(model="org/embedder")
    assert rig.status().task == "generate"
    await rig.report("m-1")
    assert rig.status().task == "embed"


async def test_a_model_of_a_release_without_tasks_is_told_to_generate_until_its_spec_changes(rig):
    await start(rig, RELEASED)
    rig.runtime.release, rig.runtime.sizing = "second", Sizing(PROTOCOL, problem=Problem("ModelNotFound", ""))
    await rig.reconcile()
    assert rig.status().keeps_generating, "a failed sizing does not forget it"
    kept = model().model_copy(update={"status": rig.status()})
    (container,) = sizing_pod(kept, SETTINGS, "second", ["n"], None)["spec"]["containers"]
    place = {"device": "cpu", "max_model_len": 8, "host_kv": 0, "host": "h", "port": 1, "control_port": 2}
    assert "--runner=generate" in set(container["args"]) & set(
        serve_flags(kept, VISION, state_dir="s", **place)
    )
    rig.runtime.sizing = Sizing(PROTOCOL, size=EMBEDDER)
    await rig.apply(args=["--runner=auto"])
    assert not rig.status().keeps_generating


async def test_an_upgrade_brings_images_where_there_is_room(rig):
    await start(rig, RELEASED)
    assert ((await upgrade(rig)).images, rig.status().images) == (True, False)
    await rig.report("m-1")
    assert rig.status().images


async def test_an_upgrade_never_lowers_a_length_and_nor_does_a_later_replica(rig):
    await start(rig, RELEASED, gibibytes=30)
    assert (await upgrade(rig)) == rig.runtime.records["m-0"].bounds
    await rig.apply(replicas=0)
    await rig.apply(replicas=1)
    assert not rig.runtime.records["m-2"].bounds.images
    await rig.apply(dtype="float16")
    assert rig.runtime.records["m-3"].bounds.images, "a new spec has no past"


async def test_an_upgrade_stays_within_a_memory_limit(rig):
    await start(rig, RELEASED)
    rig.runtime.ceilings = [Ceiling(-1, "the memory limit in podTemplate")]
    assert not (await upgrade(rig)).images


async def test_a_node_with_host_memory_for_text_alone_serves_text(rig):
    rig.gpus.host_memory = lambda node: 19 * GiB
    await start(rig, VISION)
    assert (rig.reason("Scheduled"), rig.runtime.records["m-0"].bounds.images) == ("Scheduled", False)


async def test_a_replica_that_the_scheduler_refuses_sheds_its_pool_and_then_its_tower(rig, monkeypatch):
    monkeypatch.setattr(reclaimer, "SETTLE_SECONDS", 0)
    await rig.cordon("b")

    def pooled(size, **fields):
        footprint = size.cuda.with_host_kv(GiB)
        return structs.replace(size, cpu=footprint, cuda=footprint, host_kv_yields=True, **fields)

    await start(rig, pooled(VISION, text_only=pooled(VISION.text_only)))
    rig.runtime.room, tried = 18 * GiB, []
    while (record := next(iter(rig.runtime.records.values()))).bounds.host_memory > rig.runtime.room:
        tried.append((record.bounds.images, record.bounds.pool))
        assert len(tried) < 4, tried
        requested = record.bounds.host_memory
        refusal = Shortage("NoHostMemory", "", missing={Budget("node", "a"): 0}, requested=requested)
        rig.runtime.put(replace(record, trouble=refusal, up=False))
        await rig.reconcile()
        rig.runtime.end(record.name)
        await rig.reconcile()
    assert (tried, record.bounds.images) == ([(True, GiB), (True, 0)], False)
