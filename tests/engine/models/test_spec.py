"""A spec travels to its worker, and its layers' cache specs make the block plan."""

import dataclasses

import msgspec
import pytest
from msgspec.structs import asdict, replace

from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.selftest.random_model import llama_shaped
from tests.engine.published import CONFIGS, published
from tests.engine.tiny import TINY

SPEC = llama_shaped("float32", **TINY)
# The keys and values of one of its layers, for 16 positions.
LAYER_BYTES = 16 * 2 * TINY["kv_heads"] * TINY["head_dim"] * 4


class HalfPrecisionKv(Attention, frozen=True):
    def cache(self, model):
        return dataclasses.replace(super().cache(model), dtype="float16")


def with_mixers(*mixers):
    return replace(SPEC, layers=tuple(replace(SPEC.layers[0], mixer=mixer) for mixer in mixers))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_spec_is_the_same_after_msgpack(name):
    _, spec = published(name)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec) == spec


def test_each_layers_cache_takes_room_in_its_own_dtype():
    plain = SPEC.layers[0].mixer
    plan = block_plan(with_mixers(HalfPrecisionKv(**asdict(plain)), plain), 16)
    assert (plan.places, plan.size) == ((0, LAYER_BYTES // 2), LAYER_BYTES * 3 // 2)


def test_a_layer_that_reads_anothers_cache_takes_no_room():
    plain = SPEC.layers[0].mixer
    plan = block_plan(with_mixers(plain, plain, replace(plain, reads=1)), 16)
    assert (plan.places, plan.size) == ((0, LAYER_BYTES, LAYER_BYTES), 2 * LAYER_BYTES)


def test_a_cache_spec_says_how_far_back_its_layer_looks():
    assert {cache.window for cache in published("gemma-4-31B")[1].caches} == {0, 1024}
