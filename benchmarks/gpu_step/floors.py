"""The least that a layer or a step must do: the bytes of weights and cache, and its products' operations."""

import math
from typing import NamedTuple

from hotseat_engine.models.cache import PagedCache


class Floor(NamedTuple):
    moved: float
    operations: float = 0


def layer_floor(spec, index, batch):
    """Tokens are taken to choose their experts evenly, and a recurrence's own arithmetic is left out."""
    layer, cache, tokens = spec.layers[index], spec.caches[index], sum(batch.counts)
    moved = operations = 0
    for weight in spec.weights():
        if weight.name.startswith(f"layers.{index}."):
            share = layer.experts.top_k / layer.experts.count if ".experts." in weight.name else 1
            moved += weight.size * (1 - (1 - share) ** tokens)
            operations += 2 * tokens * share * math.prod(weight.shape)
    for new, length in batch.sequences():
        if isinstance(cache, PagedCache):
            moved += length * cache.arrays * cache.row_bytes
            operations += 4 * layer.mixer.heads * layer.mixer.head_dim * new * (length - (new - 1) / 2)
        else:
            moved += 2 * cache.state_rows * cache.row_bytes
    return Floor(moved, operations)


def step_floor(spec, batch):
    floors = {layer: layer_floor(spec, spec.layers.index(layer), batch) for layer in set(spec.layers)}
    head = spec.vocab_size * spec.hidden_size
    parts = [*(floors[layer] for layer in spec.layers), Floor(2 * head, 2 * head * len(batch.counts))]
    return Floor(*map(sum, zip(*parts, strict=True)))
