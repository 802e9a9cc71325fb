from dataclasses import replace

import msgspec
import pytest

from hotseat_engine.contract import Footprint, ModelSize
from hotseat_operator.api.shared_gpu import PRODUCT_LABEL
from hotseat_operator.policy.placement.choice import host_memory, place
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.usage import Usage
from tests.operator.resources import model

GiB = 2**30
# 17Gi and a little, and 1Gi more for each 8,192 tokens.
FOOTPRINT = Footprint(GiB, 0, 16 * GiB, 2 * 2**20, 16, 2 * 2**20, max_model_len=32768, max_num_seqs=8)
SIZE = ModelSize("llama", "bfloat16", None, FOOTPRINT, FOOTPRINT)
PINNED, WIDE = Resident("x", GiB, True), Resident("x", GiB, False, multi_gpu=True)


def site(name, gibibytes, *residents, **labels):
    return GpuLoad(name, "cuda", gibibytes * GiB, labels, residents)


def test_the_emptiest_gpu_is_chosen():
    sites = [site("a", 80, Resident("x", 30 * GiB, False)), site("b", 80, Resident("y", 10 * GiB, False))]
    assert place(model(), SIZE, sites).gpu == "b"


def test_a_models_replicas_are_spread():
    sites = [site("a", 80, Resident("default/m", GiB, False)), site("b", 80, Resident("y", 70 * GiB, False))]
    assert place(model(), SIZE, sites).gpu == "b"


@pytest.mark.parametrize(
    "selector",
    [
        {"matchLabels": {"tier": "slow"}},
        {"matchExpressions": [{"key": "tier", "operator": "Exists"}]},
        {"matchExpressions": [{"key": "tier", "operator": "In", "values": ["slow"]}]},
        {"matchExpressions": [{"key": "new", "operator": "NotIn", "values": ["yes"]}]},
        {"matchExpressions": [{"key": "new", "operator": "DoesNotExist"}]},
    ],
)
def test_a_replica_goes_only_to_a_gpu_that_its_selector_matches(selector):
    assert (
        place(
            model(gpu={"selector": selector}), SIZE, [site("a", 80, new="yes"), site("b", 40, tier="slow")]
        ).gpu
        == "b"
    )


def test_an_open_length_is_lowered_only_where_no_gpu_holds_it():
    lowered = place(model(), SIZE, [site("small", 20)])
    assert 4096 < lowered.footprint.max_model_len < 32768
    assert lowered.floor <= 18 * GiB, "it leaves room for sleeping neighbours"
    assert (
        place(model(), SIZE, [site("small", 20), site("large", 40, Resident("x", 39 * GiB, False))]).gpu
        == "large"
    )


@pytest.mark.parametrize(
    ("spec", "sites", "reason", "words"),
    [
        ({}, [], "NoGPU", "no GPU"),
        (
            {"gpu": {"selector": {"matchLabels": {"a": "b"}}}},
            [site("a", 80)],
            "NoMatchingGPU",
            "gpu.selector",
        ),
        ({"gpu": {"count": 2}}, [site("a", 80)], "TooFewGPUs", "needs 2 GPUs of one product"),
        (
            {"gpu": {"count": 2}},
            [site("a", 80), site("b", 15), site("c", 10)],
            "DoesNotFit",
            "on each of 2 GPUs; the best 2 have as little as 15Gi",
        ),
        ({"gpu": {"count": 2}}, [site("a", 80), site("b", 80, PINNED)], "DoesNotFit", "computes alone"),
        ({"sharing": {"alwaysAwake": True}}, [site("a", 80, WIDE)], "DoesNotFit", "computes alone"),
        ({}, [site("a", 80, replace(PINNED, multi_gpu=True))], "DoesNotFit", "computes alone"),
        (
            {},
            [site("a", 10), site("b", 15)],
            "DoesNotFit",
            "needs 17Gi on a GPU; the largest has 15Gi. Use a",
        ),
        (
            {"maxModelLen": 32768},
            [site("a", 20)],
            "DoesNotFit",
            "needs 21Gi on a GPU; the largest has 20Gi. Lower maxModelLen",
        ),
        ({"gpu": {"minMemory": "90Gi"}}, [site("a", 80)], "DoesNotFit", "Lower gpu.minMemory"),
        ({"gpu": {"maxMemory": "8Gi"}}, [site("a", 80)], "DoesNotFit", "gpu.maxMemory is 8Gi"),
        ({}, [site("a", 80, Resident("x", 70 * GiB, True))], "DoesNotFit", "alwaysAwake"),
        (
            {"sharing": {"alwaysAwake": True}},
            [site("a", 80, Resident("x", 70 * GiB, False))],
            "DoesNotFit",
            "alwaysAwake",
        ),
    ],
)
def test_a_model_that_cannot_be_placed_is_told_why(spec, sites, reason, words):
    problem = place(model(**spec), SIZE, sites)
    assert problem.reason == reason
    assert words in problem.message


def test_replicas_are_spread_over_nodes():
    sites = [
        replace(site("a", 80, Resident("default/m", GiB, False)), node="one"),
        replace(site("b", 80), node="one"),
        replace(site("c", 80, Resident("y", 70 * GiB, False)), node="two"),
    ]
    assert place(model(), SIZE, sites).gpu == "c"


def test_three_idle_neighbours_are_better_than_one_busy_one():
    busy, quiet = Resident("x", 20 * GiB, False, usage=Usage(busy=0.8)), Resident("y", 20 * GiB, False)
    assert place(model(), SIZE, [site("a", 80, busy), site("b", 80, quiet, quiet, quiet)]).gpu == "b"


@pytest.mark.parametrize(("level", "offloaded", "gibibytes"), [(1, 0, 18), (2, 0, 2), (1, 4, 22)])
def test_host_memory_holds_the_image_and_offloaded_kv(level, offloaded, gibibytes):
    resource = model(sharing={"sleepLevel": level})
    size = msgspec.structs.replace(SIZE, cuda=msgspec.structs.replace(SIZE.cuda, host_kv=offloaded * GiB))
    assert host_memory(resource.spec, place(resource, size, [site("a", 80)]), "cuda") == gibibytes * GiB


def test_a_node_without_the_host_memory_is_passed_over_and_both_sizes_are_told():
    tight = replace(site("a", 80), free_host_memory=10 * GiB)
    roomy = replace(site("b", 80, Resident("x", 70 * GiB, False)), free_host_memory=18 * GiB)
    assert place(model(), SIZE, [tight, roomy]).gpu == "b"
    problem = place(model(), SIZE, [tight])
    assert problem.reason == "NoHostMemory"
    assert all(words in problem.message for words in ("needs 18Gi", "has 10Gi", "sleepLevel: 2"))


def test_several_gpus_are_the_calmest_of_one_product_on_one_node():
    def on(node, name, *residents, product="h100"):
        return replace(site(name, 80, *residents, **{PRODUCT_LABEL: product}), node=node)

    busy = Resident("x", 30 * GiB, False, usage=Usage(busy=0.5))
    sites = [
        on("n", "d"),
        on("n", "c", busy, busy),
        on("n", "b", busy),
        on("n", "a", product="l4"),
        on("m", "e"),
    ]
    assert place(model(gpu={"count": 2}), SIZE, sites).gpus == ("b", "d")
    assert place(model(gpu={"count": 4}), SIZE, sites).reason == "TooFewGPUs"


def test_all_ranks_take_the_length_of_the_smallest_gpu_and_each_needs_host_memory():
    multi_gpu, sites = model(gpu={"count": 2}), [site("a", 80), site("b", 20)]
    placement, alone = place(multi_gpu, SIZE, sites), place(model(), SIZE, sites[1:])
    assert (placement.gpus, placement.footprint) == (("a", "b"), alone.footprint)
    one = host_memory(model().spec, alone, "cuda")
    short = [replace(each, free_host_memory=2 * one - 1) for each in sites]
    assert place(multi_gpu, SIZE, short).reason == "NoHostMemory"


def test_a_busy_model_with_several_gpus_crowds_them_whatever_its_size():
    small, large = (Resident("x", size * GiB, False, usage=Usage(busy=0.5)) for size in (1, 30))
    assert (
        place(model(), SIZE, [site("a", 80, replace(small, multi_gpu=True)), site("b", 80, large)]).gpu == "b"
    )


def pooled(*, yields=True, **fields):
    footprint = msgspec.structs.replace(FOOTPRINT, host_kv=4 * GiB, **fields)
    return ModelSize("llama", "bfloat16", None, footprint, footprint, host_kv_yields=yields)


@pytest.mark.parametrize(
    ("free", "neighbours", "returning", "pool"),
    [
        pytest.param(None, (), 0, 4, id="a node of unknown size"),
        pytest.param(100, (), 0, 4, id="room for all"),
        pytest.param(18, (), 0, 0, id="room for the replica alone"),
        pytest.param(22, (), 0, 2, id="half of what is left"),
        pytest.param(38, (), 0, 1, id="its own successor keeps its room"),
        pytest.param(50, (30, 60), 0, 1, id="so does each neighbour's that has any"),
        pytest.param(22, (), 18, 2, id="a predecessor gives that room back"),
    ],
)
def test_a_default_pool_yields_to_the_node(free, neighbours, returning, pool):
    node = replace(
        site("a", 80),
        free_host_memory=free and free * GiB,
        host_needs=tuple(each * GiB for each in neighbours),
        returning_host_memory=returning * GiB,
    )
    placement = place(model(), pooled(), [node])
    assert (placement.footprint.host_kv, bool(placement.pool_lowered_by)) == (pool * GiB, pool < 4)


def test_a_node_is_not_passed_over_for_a_default_pool_but_is_for_a_given_one():
    sites = [replace(site("a", 80), free_host_memory=18 * GiB), site("b", 80, Resident("x", 70 * GiB, False))]
    assert [place(model(), pooled(yields=yields), sites).gpu for yields in (True, False)] == ["a", "b"]


def test_the_ranks_share_a_lowered_pool():
    sites = [replace(site(name, 80), free_host_memory=40 * GiB) for name in "ab"]
    assert place(model(gpu={"count": 2}), pooled(), sites).footprint.host_kv == GiB


def test_a_turn_crowds_a_gpu_by_what_it_usually_takes_though_the_longest_request_must_fit():
    size = pooled(max_model_len=131072, serving_tokens=1024)
    placement = place(model(maxModelLen=131072), size, [site("a", 80)])
    assert (placement.floor // GiB, placement.usual // GiB) == (33, 17)
    assert place(model(maxModelLen=131072), size, [site("a", 30)]).reason == "DoesNotFit"
    long = Resident("x", placement.floor, False, usage=Usage(busy=0.5), usual=placement.usual)
    large = replace(long, floor=25 * GiB, usual=0)
    assert place(model(), SIZE, [site("a", 80, large), site("b", 80, long)]).gpu == "b"
