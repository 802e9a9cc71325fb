"""Where one more replica would shorten a model's waits."""

import pytest

from hotseat_engine.contract import ModelSize
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.placement.spare import emptied, spare_gpus
from hotseat_operator.policy.usage import MANY_MISSES, Usage
from tests.operator.resources import model
from tests.operator.sizes import footprint

# It needs 71 to be awake.
SIZE = ModelSize("llama", "bfloat16", None, footprint(50), footprint(50))


def gpu(name, *residents, capacity=100, node="n"):
    return GpuLoad(name, "cuda", capacity, {}, residents, node)


def neighbour(floor=70, **usage):
    return Resident("default/other", floor, False, overhead=10, usage=Usage(**usage))


@pytest.mark.parametrize(
    ("load", "helps"),
    [
        (gpu("empty"), True),
        (gpu("a sleeper", neighbour()), True),
        (gpu("a busy one that leaves room", neighbour(20, busy_now=1)), True),
        (gpu("a busy one to take turns with", neighbour(busy_now=1)), False),
        (gpu("late already", neighbour(misses=MANY_MISSES)), False),
        (gpu("its own replica", Resident("default/m", 71, False), capacity=1000), False),
        (gpu("too small", capacity=50), False),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_gpu_is_spare_if_a_replica_could_compute_there_at_once(load, helps):
    assert bool(spare_gpus(model(), SIZE, [load])) == helps


def test_a_model_of_several_gpus_needs_whole_sets_on_one_node():
    loads = [gpu("a"), gpu("b"), gpu("c"), gpu("d", node="other")]
    assert [each.name for each in spare_gpus(model(gpu={"count": 2}), SIZE, loads)] == ["a", "b"]


def test_a_model_at_zero_is_tried_on_one_empty_node_of_each_make():
    loads = [gpu(str(index), neighbour(), node=str(index)) for index in range(50)]
    tried = emptied([*loads, gpu("large", capacity=200)])
    assert [(each.capacity, each.residents) for each in tried] == [(100, ()), (200, ())]
