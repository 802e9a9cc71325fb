"""Paged attention in plain torch: gathers each sequence's rows and hands them to SDPA.

It reads the lengths on the host, so no CUDA graph can capture it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hotseat_kernels.interface.attention import Paging

# Decodes are attended in batches of at most this many cache rows, padding included, or else alone.
BATCH_ROWS = 8192
# A prefill is attended this many queries at a time, which bounds the mask and skips most masked keys.
QUERY_TILE = 128
# A sink is weighed against the scores of this many keys at a time.
_KEY_TILE = 1024


@dataclass(frozen=True)
class _Decodes:
    # [batch]
    tokens: Tensor
    # [batch * longest]
    rows: Tensor
    # [batch, 1, 1, longest]
    visible: Tensor


@dataclass(frozen=True)
class _Prefill:
    tokens: slice
    # [length]
    rows: Tensor
    # For each token, how many positions after its own it sees. It is None if all are causal.
    ahead: list[int] | None


class Attention:
    """Works out the cache rows and masks of one step once, for all layers with this paging."""

    def __init__(self, paging: Paging) -> None:
        lengths, starts = paging.lengths.tolist(), paging.query_starts.tolist()
        device = paging.lengths.device
        self._decodes = []
        self._window = window = paging.window
        counts = [stop - start for start, stop in pairwise(starts)]
        # How many positions each sequence's tokens see, taken together.
        seen = [
            min(length, window + count - 1) if window else length
            for length, count in zip(lengths, counts, strict=True)
        ]
        # Here a decode with drafts is attended as a prefill is.
        singles = {i: seen[i] for i, count in enumerate(counts) if count == 1}
        others = [i for i, count in enumerate(counts) if count > 1]
        for batch in _batches(singles):
            sequences = torch.tensor(batch, device=device)
            positions = torch.arange(max(seen[i] for i in batch), device=device)
            last = paging.lengths[sequences, None] - 1
            if window:
                positions = positions + (last + 1 - window).clamp(min=0)
            # SDPA masks by adding, which does not hide a NaN. So padding repeats the sequence's own last row.
            rows = _rows(paging, paging.table_starts[sequences, None], positions.minimum(last))
            visible = (positions <= last)[:, None, None]
            self._decodes.append(_Decodes(paging.query_starts[sequences], rows.flatten(), visible))
        self._prefills = [
            _Prefill(
                slice(starts[i], starts[i + 1]),
                _rows(
                    paging,
                    paging.table_starts[i],
                    torch.arange(lengths[i] - seen[i], lengths[i], device=device),
                ),
                _ahead(paging, slice(starts[i], starts[i + 1]), lengths[i]),
            )
            for i in others
        ]
        # Every tile's causal mask is a lower right corner of this one.
        width = max((seen[i] for i in others), default=0)
        self._causal = torch.ones(QUERY_TILE, width, dtype=torch.bool, device=device).tril_(
            width - QUERY_TILE
        )
        if window:
            self._causal.triu_(width - QUERY_TILE + 1 - window)

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        cap: float,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, head_dim = keys.shape
        grouped = queries.view(queries.shape[0], kv_heads, -1, head_dim)
        out = grouped.new_empty(grouped.shape)
        if kv_scales is not None:
            # Scaling the queries and the result is less work than scaling every key and value.
            grouped = (grouped * kv_scales[0, :, None, None]).to(queries.dtype)
        sinks = None if sinks is None else sinks.view(kv_heads, -1)
        for batch in self._decodes:
            # The heads of a group stand in for query positions, so that each key is read once.
            shape = (batch.tokens.shape[0], -1, kv_heads, head_dim)
            k = _gather(keys, batch.rows, out.dtype).view(shape).transpose(1, 2)
            v = _gather(values, batch.rows, out.dtype).view(shape).transpose(1, 2)
            q = grouped.index_select(0, batch.tokens)
            attended = masked_attention(q, k, v, batch.visible, scale, cap, sinks)
            out.index_copy_(0, batch.tokens, attended)
            # Free these before the next gather, since the footprint was measured with one long sequence.
            del k, v
        for prefill in self._prefills:
            k, v = _gather(keys, prefill.rows, out.dtype), _gather(values, prefill.rows, out.dtype)
            self._prefill(
                grouped[prefill.tokens], k, v, prefill.ahead, scale, cap, sinks, out[prefill.tokens]
            )
            del k, v
        if kv_scales is not None:
            out.mul_(kv_scales[1, :, None, None])
        return out.flatten(1, 2)

    def _prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ahead: list[int] | None,
        scale: float,
        cap: float,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        count, past = q.shape[0], k.shape[0] - q.shape[0]
        # All as [group, kv_heads, positions, head_dim]. Were keys repeated along the second axis, SDPA on
        # CUDA would give the 65th query the first one's mask (pytorch#191937).
        q, out = q.permute(2, 1, 0, 3), out.permute(2, 1, 0, 3)
        k, v = (x.transpose(0, 1).expand(len(q), -1, -1, -1) for x in (k, v))
        sinks = None if sinks is None else sinks.T[:, :, None]
        for first in range(0, count, QUERY_TILE):
            stop = min(first + QUERY_TILE, count)
            seen = past + stop
            oldest = max(past + first + 1 - self._window, 0) if self._window else 0
            mask = self._causal[first - stop :, oldest - seen :]
            if ahead and any(own := ahead[first:stop]):
                seen += own[-1]
                positions = torch.arange(past + first, past + stop, device=q.device)[:, None]
                distances = torch.arange(oldest, seen, device=q.device) - positions
                mask = distances <= positions.new_tensor(own)[:, None]
                if self._window:
                    mask &= distances > -self._window
            out[:, :, first:stop] = masked_attention(
                q[:, :, first:stop], k[:, :, oldest:seen], v[:, :, oldest:seen], mask, scale, cap, sinks
            )


def _ahead(paging: Paging, tokens: slice, length: int) -> list[int] | None:
    if paging.last_seen is None:
        return None
    last_seen = paging.last_seen[tokens].tolist()
    return [last - own for own, last in enumerate(last_seen, length - len(last_seen))]


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """The last two axes of `q`, `k` and `v` are positions and numbers.

    As in SDPA, a mask that is not boolean is added to the scores. A cap and sinks need a mask.
    """
    if visible is None:
        return scaled_dot_product_attention(q, k, v, scale=scale)
    if cap:
        out = _scores(q, k, visible, scale, cap).softmax(-1).to(v.dtype) @ v
    else:
        out = scaled_dot_product_attention(q, k, v, visible, scale=scale)
    if sinks is None:
        return out
    # A sink leaves the keys' weights in proportion, and only takes a share of their sum.
    tiles = zip(torch.split(k, _KEY_TILE, -2), torch.split(visible, _KEY_TILE, -1), strict=True)
    masses = torch.stack([_scores(q, *tile, scale, cap).logsumexp(-1) for tile in tiles])
    return out.mul_((masses.logsumexp(0) - sinks).sigmoid_()[..., None])


def _scores(q: Tensor, k: Tensor, visible: Tensor, scale: float, cap: float) -> Tensor:
    scores = q.float() @ k.float().mT
    scores = scores.mul_(scale / cap).tanh_().mul_(cap) if cap else scores.mul_(scale)
    return scores.masked_fill_(~visible, -torch.inf) if visible.dtype == torch.bool else scores.add_(visible)


def _gather(cache: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if cache.dtype == dtype:
        return cache.index_select(0, rows)
    return cache.view(torch.uint8).index_select(0, rows).view(cache.dtype).to(dtype)


def _rows(paging: Paging, table_start: Tensor, positions: Tensor) -> Tensor:
    blocks = paging.tables[table_start + positions // paging.block_size]
    return blocks * paging.block_stride + positions % paging.block_size


def _batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    """Groups sequences of similar length, longest first."""
    order = sorted(lengths, key=lambda i: -lengths[i])
    while order:
        longest = lengths[order[0]]
        # A little padding is cheaper than another call.
        batch = [i for i in order[: max(BATCH_ROWS // longest, 1)] if 2 * lengths[i] + 128 >= longest]
        yield batch
        order = order[len(batch) :]
