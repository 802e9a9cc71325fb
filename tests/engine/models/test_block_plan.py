"""What sliding windows save in the published models, and what releases that know no windows book for them."""

import msgspec
import pytest
from msgspec.structs import replace

from hotseat_engine.config.sizing import checkpoint_of, model_size
from hotseat_engine.contract import Footprint, demand_of
from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.footprint import estimate
from hotseat_engine.models.layout import stored_shapes
from hotseat_engine.models.sharding import sharded
from hotseat_engine.selftest.random_model import llama_shaped
from tests.engine.hub_checkpoints.releases import Release
from tests.engine.published import published
from tests.engine.worker.inprocess import options_of

GiB = 2**30


def footprint(spec):
    spec = replace(spec, trims_windows=True)
    return estimate(spec, "cuda", max_model_len=32768, max_num_seqs=128, max_batch_tokens=4096)


def kv(sized):
    return sized.minimum - sized.overhead - sized.activations - sized.weights


def windowed(*windows):
    """Mistral 7B's KV, with these windows in its layers."""
    shape = {"vocab": 8, "hidden": 8, "inner": 8, "heads": 32, "kv_heads": 8, "head_dim": 128}
    spec = llama_shaped("bfloat16", layers=len(windows), **shape)
    layers = [
        replace(each, mixer=replace(each.mixer, window=size))
        for each, size in zip(spec.layers, windows, strict=True)
    ]
    return replace(spec, layers=tuple(layers), max_positions=32768, trims_windows=True)


SPECS = {
    "gemma-4-31B": lambda: published("gemma-4-31B")[1],
    "gemma-4-26B-A4B": lambda: sharded(published("gemma-4-26B-A4B")[1], 4),
    "gemma-4-E2B": lambda: published("gemma-4-E2B")[1],
    "mistral": lambda: windowed(*[4096] * 32),
    "gpt-oss": lambda: windowed(*[128, 0] * 12),
}


def test_gemma_4_31b_is_sized_at_under_4gi_of_kv_for_32k_tokens(tmp_path):
    config, spec = published("gemma-4-31B")
    config.text_config.max_position_embeddings = 262144
    shapes = {
        name.replace("model.", "model.language_model.", 1): shape
        for name, shape in stored_shapes(spec).items()
    }
    Release(config.to_dict(), lambda _: shapes, {}).save(tmp_path)

    def sized(*flags):
        options = options_of(tmp_path, "--max-model-len=32768", *flags)
        return model_size(checkpoint_of(options), options)

    whole, trimmed = sized("--disable-hybrid-kv-cache-manager"), sized()
    assert kv(whole.cuda) > whole.kv_per_request == 27.5 * GiB
    assert 3.25 * GiB < trimmed.kv_per_request < kv(trimmed.cuda) < 4 * GiB


def test_a_model_whose_layers_all_have_windows_needs_no_more_for_a_longer_request():
    sized = footprint(SPECS["mistral"]())
    assert sized.minimum == sized.floor(4096 + 256) > sized.floor(4096)
    assert sized.shortened(sized.minimum).max_model_len == 32768


@pytest.mark.parametrize("windows", [[32768] * 2, [0, 32768], [0] * 30 + [4096]])
def test_windows_that_would_save_nothing_get_no_tables(windows):
    assert block_plan(windowed(*windows), 16).windows is None


@pytest.mark.parametrize("name", SPECS)
def test_no_two_layers_share_a_byte_and_a_reader_finds_its_writer(name):
    spec = replace(SPECS[name](), trims_windows=True)
    plan, end = block_plan(spec, 16), 0
    for place, layer in sorted((place, layer) for layer, place in enumerate(plan.places)):
        cache, (table, offset) = spec.caches[layer], plan.locate(place)
        assert bool(table) == bool(cache.window)
        if cache.reads is None:
            assert place >= end
            end = place + (size := 2 * 16 * cache.row_bytes)
            assert offset + size <= plan.size
        else:
            assert place == plan.places[cache.reads]


@pytest.mark.parametrize("name", SPECS)
def test_a_release_that_knows_no_windows_never_books_less(name):
    sized = footprint(SPECS[name]())
    fields = msgspec.to_builtins(sized)
    del fields["windows"]
    released = msgspec.convert(fields, Footprint)
    assert (released.dozing, released.maximum) == (sized.dozing, sized.maximum)
    for length in range(1, 32768, 499):
        assert released.floor(length) >= sized.floor(length)
        assert sized.shortened(sized.floor(length)).max_model_len >= length
        assert sized.blocks(sized.floor(length)) > sized.request_blocks(length)


class Request(msgspec.Struct):
    prompt: int
    length: int
    limit: int = 32768
    reach: int = 32768


@pytest.mark.parametrize(("kept", "lost"), [(0, 4), (0.9, 4), (2.5, 2), (4, 0)])
def test_what_a_pause_loses_is_counted_in_tokens_and_in_whole_requests(kept, lost):
    sized = footprint(SPECS["gemma-4-31B"]())
    sized = replace(sized, host_kv=int(kept * sized.request_blocks(1024)) * sized.block_bytes)
    assert demand_of(sized, [Request(1, 1008)] * 4, load=False, waited=0).recompute == lost * 1024


def test_demand_counts_each_requests_windows_and_room_for_a_long_chunk():
    def blocks(*requests):
        return demand_of(sized, requests, load=False, waited=0).tokens // 16

    sized = footprint(SPECS["gemma-4-31B"]())
    for length in (100, 2000, 30000):
        held = 8 * sized.request_blocks(length + 256)
        assert held <= blocks(*[Request(length - 1, length)] * 8) < 2.2 * held
    assert blocks(Request(9000, 9000)) >= sized.request_blocks(9000) + 10 * 4096 // 16
