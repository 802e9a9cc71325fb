"""Footprints in small round numbers."""

from hotseat_engine.contract import Footprint


def footprint(weights, *, overhead=10, activations=0, max_model_len=10, max_num_seqs=8, **more):
    """One byte a token, and so `overhead + activations + weights + 1 + max_model_len` to be awake."""
    return Footprint(overhead, activations, weights, 1, 1, 1, max_model_len, max_num_seqs, **more)
