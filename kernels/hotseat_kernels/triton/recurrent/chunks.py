"""A prefill's recurrence, a chunk of inputs at a time, as matrix products.

Let S be the state before a chunk, as [keys, values]. Let `g[i]` be the decay from there to input i, and
`M[i, j]` the decay from input j to input i, or 0 if j is later. Input i adds `k[i]' W[i]` to the state, so

    reads = g * (Q S) + (M * (Q K')) W        and the next S = g[-1] * S + K' (M[-1] * W).

In Mamba-2, W is `rate * V`. In the delta rule each row of W depends on those before it:

    W = inverse(I + A) (rate * (V - g * (K S))),    where A is `rate * M * (K K')` below the diagonal.

`_prepare_chunks` computes all that does not depend on S, for all chunks at once. `_scan_chunks` then takes a
sequence's chunks in order. The state stays in float32, and only the copies that enter a product are rounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.recurrence import Recurrence
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.recurrent.addressing import cache_row, extent_of, input_row

# A stronger decay leaves nothing that float32 could add to a sum. Without this bound, it would swamp the
# weak decays that follow it in a chunk's running sum.
_LEAST_LOG_DECAY = tl.constexpr(-25.0)
# This many prefills run side by side, each in a program for every head and run of values. That fills a GPU,
# and programs for every sequence would mostly be started only to find a decode.
_LANES = 4


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies a tile of any type by one in float32, which may be outside float16's range."""
    if a.dtype == tl.float16:
        scales = tl.maximum(tl.max(tl.abs(b), 0), 1e-30)[None, :]
        product = tl.dot(a, (b * (1 / scales)).to(a.dtype)) * scales
    else:
        product = tl.dot(a, b.to(a.dtype), input_precision="ieee")
    return product


@triton.jit
def _inverse(a: tl.tensor, CHUNK: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of `I + a`, where `a` is 0 from the diagonal up.

    Each level joins the inverses of neighbouring blocks on the diagonal: the corner between them is
    `-lower @ corner of a @ upper`. A series in powers of `a` would lose every digit when keys repeat.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -a.to(tl.float32), 0.0))
    for level in range(1, LEVELS):
        blocks, corners = inverse.to(a.dtype), tl.where(apart >> level == 1, a, 0.0).to(a.dtype)
        left = tl.dot(blocks, corners, input_precision="ieee").to(a.dtype)
        inverse -= tl.dot(left, blocks, input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _prepare_chunks(
    qkv: tl.tensor,
    gates: tl.tensor,
    scores: tl.tensor,
    solved: tl.tensor,
    decays: tl.tensor,
    query_starts: tl.tensor,
    replays: tl.tensor,
    drafts: tl.tensor,
    chunk_ends: tl.tensor,
    chunk_owners: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    SPARE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    head, dims, own = tl.program_id(0), tl.arange(0, WIDTH)[None, :], tl.arange(0, CHUNK)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    chunks = tl.load(chunk_ends + sequences - 1).to(tl.int32)
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), num_stages=1):
        sequence = tl.load(chunk_owners + chunk)
        extent = extent_of(sequence, query_starts, replays, drafts, tokens, SPARE)
        index = (chunk - tl.load(chunk_ends + sequence - 1, sequence > 0, 0).to(tl.int32)) * CHUNK + own
        at, real = input_row(extent, index), index < extent.kept
        source, is_key = queries + at[:, None] * CHANNELS, real[:, None] & (dims < KEY_DIM)
        q, k = tl.load(source, is_key, 0.0), tl.load(source + KEY_HEADS * KEY_DIM, is_key, 0.0)
        rate = tl.load(gates + (at * 2 + 1) * HEADS + head, real, 0.0)
        sums = tl.cumsum(tl.maximum(tl.load(gates + at * 2 * HEADS + head, real, 0.0), _LEAST_LOG_DECAY), 0)
        # A decay between two inputs is never the quotient of two others, which may both be 0.
        between = tl.exp(tl.where(own[:, None] >= own[None, :], sums[:, None] - sums[None, :], float("-inf")))
        to_end = tl.exp(tl.min(sums, 0) - sums)
        if solved is None:
            between, to_end = between * rate[None, :], to_end * rate

        place = at * HEADS + head
        tl.store(decays + 2 * place, tl.exp(sums), real)
        tl.store(decays + 2 * place + 1, to_end, real)
        square = place[:, None] * CHUNK + own[None, :]
        tl.store(scores + square, between * tl.dot(q, tl.trans(k), input_precision="ieee"), real[:, None])
        if solved is not None:
            a = rate[:, None] * between * tl.dot(k, tl.trans(k), input_precision="ieee")
            a = tl.where(own[:, None] > own[None, :], a, 0.0).to(solved.dtype.element_ty)
            inverse = _inverse(a, CHUNK, LEVELS)
            tl.store(solved + square, inverse * rate[None, :], real[:, None])


@triton.jit(do_not_specialize=["tokens", "first_row", "sequences"])
def _scan_chunks(
    qkv: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    starts: tl.tensor,
    replays: tl.tensor,
    drafts: tl.tensor,
    tables: tl.tensor,
    tokens: tl.int32,
    first_row: tl.int32,
    SPARE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    scores: tl.tensor,
    solved: tl.tensor,
    decays: tl.tensor,
    prefill_ends: tl.tensor,
    prefills: tl.tensor,
    sequences: tl.int32,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    head, dims, own = tl.program_id(1), tl.arange(0, WIDTH), tl.arange(0, CHUNK)
    run = tl.program_id(0) * RUN + tl.arange(0, RUN)
    is_key, is_value = dims < KEY_DIM, run < VALUE_DIM
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM
    keys, values = queries + KEY_HEADS * KEY_DIM, qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
    count = tl.load(prefill_ends + sequences - 1).to(tl.int32)
    for prefill in tl.range(tl.program_id(2), count, tl.num_programs(2), num_stages=1):
        sequence = tl.load(prefills + prefill)
        extent = extent_of(sequence, query_starts, replays, drafts, tokens, SPARE)
        table, own_rows = tables + sequence * BLOCKS, first_row + head * VALUE_DIM + run[None, :]
        in_state, has_state = is_key[:, None] & is_value[None, :], tl.load(starts + sequence) > 0
        rows = cache_row(table, own_rows, is_value[None, :], BLOCK_STRIDE)
        state = tl.load(states + rows * KEY_DIM + dims[:, None], in_state & has_state, 0.0)

        for first in tl.range(0, extent.kept, CHUNK, num_stages=STAGES):
            index = first + own
            at, real = input_row(extent, index), index < extent.kept
            source, place = at * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM), at[:, None] * HEADS + head
            in_keys, in_values = real[:, None] & is_key[None, :], real[:, None] & is_value[None, :]
            since_start = tl.load(decays + 2 * place, real[:, None], 0.0)
            q = tl.load(queries + source[:, None] + dims[None, :], in_keys, 0.0)
            read = since_start * _times(q, state)
            v = tl.load(values + source[:, None] + run[None, :], in_values, 0.0).to(tl.float32)
            written, square = v, place * CHUNK + own[None, :]
            if solved is not None:
                k = tl.load(keys + source[:, None] + dims[None, :], in_keys, 0.0)
                errors = v - since_start * _times(k, state)
                written = _times(tl.load(solved + square, real[:, None], 0.0), errors)

            read += _times(tl.load(scores + square, real[:, None], 0.0), written)
            if solved is not None:
                read *= KEY_DIM**-0.5
            if skip is not None:
                read += tl.load(skip + head) * v
            is_token = index[:, None] >= extent.replays
            tl.store(out + place * VALUE_DIM + run[None, :], read, in_values & is_token)

            # The keys are loaded again, since Triton would keep them in registers to transpose them.
            columns = tl.load(keys + source[None, :] + dims[:, None], is_key[:, None] & real[None, :], 0.0)
            written *= tl.load(decays + 2 * place + 1, real[:, None], 0.0)
            last = input_row(extent, tl.minimum(first + CHUNK, extent.kept) - 1)
            state = state * tl.load(decays + 2 * (last * HEADS + head)) + _times(columns, written)
        # The rows are found again, since the loop has no registers to spare for them.
        rows = cache_row(table, own_rows, is_value[None, :], BLOCK_STRIDE)
        tl.store(states + rows * KEY_DIM + dims[:, None], state, in_state)


class Prefills:
    """Lists a step's prefills and their chunks on the device, so that no grid depends on their lengths.

    A prefill is a sequence with more tokens than one and its drafts. Its chunks count from its first input.
    """

    def __init__(self, step: Recurrence, tile: tiles.Tiles) -> None:
        self._step, self._tile, self._sequences = step, tile, len(step.starts)
        counts = step.query_starts.diff()
        is_prefill = counts > 1 + step.spare
        chunks = triton.cdiv(counts + step.replays - step.drafts, tile.columns) * is_prefill
        most = (step.tokens + self._sequences * step.spare) // tile.columns + self._sequences
        numbers = torch.arange(most, device=counts.device)
        # How many there are up to each sequence's end, and the sequence that each belongs to.
        self._prefills, self._chunks = (
            (ends, torch.searchsorted(ends, numbers, right=True))
            for ends in (is_prefill.cumsum(0), chunks.cumsum(0))
        )

    def prepare(
        self, qkv: Tensor, gates: Tensor, key_heads: int, key_dim: int, delta: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """For each input and head: its rows of `M * (Q K')` and of the inverse, and its `g` and `M[-1]`.

        The rates are folded into the inverse, or else into M.
        """
        step, tile, heads, chunk = self._step, self._tile, gates.shape[2], self._tile.columns
        scores = qkv.new_empty(len(qkv), heads, chunk)
        # Keys have unit length and rates are at most 1, so no entry of A or of the inverse is much above 1.
        # That suits float16. bfloat16's rounding errors would add up along a chunk whose keys repeat.
        precise = torch.float16 if qkv.dtype == torch.bfloat16 else qkv.dtype
        solved = torch.empty_like(scores, dtype=precise) if delta else None
        prepared = scores, solved, gates.new_empty(len(qkv), heads, 2)
        _prepare_chunks[(heads, triton.cdiv(step.tokens, chunk))](
            qkv, gates, *prepared, step.query_starts, step.replays, step.drafts, *self._chunks,
            step.tokens, self._sequences, step.spare, qkv.shape[1], key_heads, heads, key_dim,
            tiles.padded(key_dim), chunk, chunk.bit_length() - 1, num_warps=tile.warps,
        )  # fmt: skip
        return prepared

    def scan(self, operands: tuple[object, ...], heads: int, key_dim: int, value_dim: int) -> None:
        """Takes the operands that it shares with `scan.py`'s kernel, and then those from `prepare`."""
        tile = self._tile
        _scan_chunks[(triton.cdiv(value_dim, tile.rows), heads, min(self._sequences, _LANES))](
            *operands, *self._prefills, self._sequences,
            tiles.padded(key_dim), tile.rows, tile.columns, tile.stages, num_warps=tile.warps,
        )  # fmt: skip
