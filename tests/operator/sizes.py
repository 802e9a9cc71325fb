"""Footprints in small round numbers."""

from hotseat_engine.contract import Footprint


def footprint(weights, *, overhead=10, activations=0, max_model_len=10, max_num_seqs=8, **more):
    """One byte a token, and so `overhead + activations + weights + 1 + max_model_len` to be awake."""
    return Footprint(overhead, activations, weights, 1, 1, 1, max_model_len, max_num_seqs, **more)


def without_kv(weights, *, overhead=10, activations=0, chunk=1):
    """The footprint of a pooling model, which keeps no KV cache."""
    return Footprint(overhead, activations, weights, 0, 16, chunk, 512, 8, serving_tokens=2048)
