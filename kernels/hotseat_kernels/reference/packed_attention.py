"""Attention over packed sequences in plain torch: hands each sequence to SDPA.

It reads the sequences' starts on the host, so no CUDA graph can capture it.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from hotseat_kernels.interface.attention import HeadNorms, PackedHeads, Packing, RopeWrite, Rotation
from hotseat_kernels.reference.attention import QUERY_TILE, masked_attention
from hotseat_kernels.reference.rope_write import rope_write


def split_heads(
    qkv: Tensor, heads: PackedHeads, rotation: Rotation | None, norms: HeadNorms | None, write: RopeWrite
) -> tuple[Tensor, ...]:
    """Returns the queries, keys and values, each [tokens, its heads, head_dim].

    They are views of `qkv` if there is nothing to rotate or norm. Otherwise `write` makes them, with a
    cache that has a row for each token.
    """
    tokens, kv_heads = len(qkv), heads.kv_heads
    if rotation is None and norms is None:
        return tuple(
            qkv.view(tokens, -1, heads.head_dim).split_with_sizes((heads.heads, kv_heads, kv_heads), 1)
        )
    keys, values = (qkv.new_empty(tokens, kv_heads, heads.head_dim) for _ in range(2))
    return write(qkv, rotation, norms, keys, values, torch.arange(tokens, device=qkv.device)), keys, values


class PackedAttention:
    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._sequences = [slice(*ends) for ends in pairwise(packing.starts.tolist())]

    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        queries, keys, values = split_heads(qkv, heads, rotation, norms, rope_write)
        out = qkv.new_empty(queries.shape)
        # All as [group, kv_heads, tokens, head_dim], for the reason that paged attention gives.
        q, attended = (
            torch.unflatten(x, 1, (heads.kv_heads, -1)).permute(2, 1, 0, 3) for x in (queries, out)
        )
        k, v = (x.transpose(0, 1).expand(len(q), -1, -1, -1) for x in (keys, values))
        sinks = None if sinks is None else sinks.view(heads.kv_heads, -1).T[:, :, None]
        explicit = bool(heads.cap) or sinks is not None or biases is not None
        for own, seen, visible in self._tiles(explicit=explicit):
            if biases is not None and visible is not None:
                added = torch.unflatten(_spread(biases, own, seen), 0, (heads.kv_heads, -1)).transpose(0, 1)
                visible = added.where(visible, -torch.inf).to(qkv.dtype)
            attended[:, :, own] = masked_attention(
                q[:, :, own], k[:, :, seen], v[:, :, seen], visible, heads.scale, heads.cap, sinks
            )
        return out.flatten(1)

    def _tiles(self, *, explicit: bool) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Yields runs of queries, each with the keys that it sees and its mask, if it needs one."""
        causal, window, device = self._packing.causal, self._packing.window, self._packing.starts.device
        for sequence in self._sequences:
            length = sequence.stop - sequence.start
            before = min(window or length, length) - 1
            after = 0 if causal else before
            if after == length - 1 and not explicit:
                yield sequence, sequence, None
                continue
            for first in range(sequence.start, sequence.stop, QUERY_TILE):
                stop = min(first + QUERY_TILE, sequence.stop)
                oldest, end = max(first - before, sequence.start), min(stop + after, sequence.stop)
                visible = torch.ones(stop - first, end - oldest, dtype=torch.bool, device=device)
                visible.tril_(first - oldest + after).triu_(first - oldest - before)
                yield slice(first, stop), slice(oldest, end), visible


def _spread(biases: Tensor, own: slice, seen: slice) -> Tensor:
    """Returns each query's bias for each key, as [heads, queries, keys]."""
    queries, keys = (torch.arange(run.start, run.stop, device=biases.device) for run in (own, seen))
    reach = biases.shape[1] // 2
    return biases[:, (keys - queries[:, None]).clamp_(-reach, reach) + reach]
