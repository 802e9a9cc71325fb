"""Models of real sizes on the meta device, where they take no memory."""

from types import SimpleNamespace

import torch
from msgspec.structs import replace

from hotseat_engine.models.adapters import NO_SLOTS
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.layout import layout
from hotseat_engine.selftest.random_model import llama_shaped
from hotseat_engine.worker.execution.model import LoadedModel
from tests.engine.published import published


def odd_attention(spec):
    layers = (replace(layer, mixer=replace(layer.mixer, rope=None, cap=50.0)) for layer in spec.layers)
    return replace(spec, layers=tuple(layers))


def each_kind_of_layer(name):
    _, spec = published(name)
    # A layer that reads another's KV knows it by its place.
    kept = 1 + max(map(spec.layers.index, spec.layers))
    return replace(spec, layers=spec.layers[:kept], draft_tokens=2)


def with_a_capped_layer(spec):
    """Caps the first layer's attention scores, as Gemma 2 does."""
    first = spec.layers[0]
    return replace(spec, layers=(replace(first, mixer=replace(first.mixer, cap=50.0)), *spec.layers[1:]))


SPECS = {
    "qwen3-next": each_kind_of_layer("Qwen3-Next-80B-A3B"),
    "gemma-4-31b": with_a_capped_layer(each_kind_of_layer("gemma-4-31B")),
    "granite-8b": llama_shaped(
        "bfloat16", vocab=49159, hidden=4096, inner=12800, layers=2, heads=32, kv_heads=8, head_dim=128
    ),
    "smollm2-135m-float32": llama_shaped(
        "float32", vocab=49152, hidden=576, inner=1536, layers=2, heads=9, kv_heads=3, head_dim=64
    ),
    "capped-heads-of-80": odd_attention(
        llama_shaped(
            "float16", vocab=32000, hidden=2560, inner=6912, layers=2, heads=28, kv_heads=4, head_dim=80
        ),
    ),
}


def meta_model(spec, slots=NO_SLOTS):
    memory = torch.empty(80 * 2**30, dtype=torch.uint8, device="meta")
    arena = SimpleNamespace(memory=memory, size=len(memory))
    return LoadedModel(
        Decoder(spec, memory, 16, slots=slots), arena, None, layout(spec).size + slots.total, lambda: None
    )
