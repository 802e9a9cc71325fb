"""The gated delta rule, and Mamba-2's selective scan. A program takes one sequence, head and run of values.

It keeps that part of the state in registers and goes token by token. Of a prefill it takes only the drafts,
once `chunks.py` has taken the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.recurrence import Recurrence
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.recurrent.addressing import cache_row, extent_of, input_row
from hotseat_kernels.triton.recurrent.chunks import Prefills


@triton.jit(do_not_specialize=["tokens", "first_row"])
def _scan_tokens(
    gates: tl.tensor,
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
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    extent = extent_of(sequence, query_starts, replays, drafts, tokens, SPARE)
    is_prefill = extent.tokens > 1 + SPARE
    begin, end = tl.where(is_prefill, extent.kept, 0), extent.replays + extent.tokens
    if begin == end:
        return
    dims, run = tl.arange(0, WIDTH), tl.program_id(2) * RUN + tl.arange(0, RUN)
    is_key, is_value = dims < KEY_DIM, run < VALUE_DIM
    rows = cache_row(tables + sequence * BLOCKS, first_row + head * VALUE_DIM + run, is_value, BLOCK_STRIDE)
    stored, real = states + rows[:, None] * KEY_DIM + dims[None, :], is_value[:, None] & is_key[None, :]
    state = tl.load(stored, real & (is_prefill | (tl.load(starts + sequence) > 0)), 0.0)

    key_head = head // (HEADS // KEY_HEADS)
    for index in tl.range(begin, end, num_stages=STAGES):
        at = input_row(extent, index)
        source = qkv + at * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        q = tl.load(source + key_head * KEY_DIM + dims, is_key, 0.0).to(tl.float32)[None, :]
        k = tl.load(source + (KEY_HEADS + key_head) * KEY_DIM + dims, is_key, 0.0).to(tl.float32)[None, :]
        v = tl.load(source + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + run, is_value, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(gates + at * 2 * HEADS + head))
        written = v - tl.sum(state * k, 1) if DELTA else v
        state += (written * tl.load(gates + (at * 2 + 1) * HEADS + head))[:, None] * k
        read = tl.sum(state * q, 1)
        if DELTA:
            read *= KEY_DIM**-0.5
        if skip is not None:
            read += tl.load(skip + head) * v
        tl.store(out + (at * HEADS + head) * VALUE_DIM + run, read, is_value & (index >= extent.replays))
        if index + 1 == extent.kept:
            tl.store(stored, state, real)


class DeltaRule:
    """Finds the prefills of one step once, for all layers."""

    _delta = True

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = recurrence
        self._prefills: Prefills | None = None

    def __call__(
        self,
        qkv: Tensor,
        gates: Tensor,
        states: Tensor,
        first_row: int,
        key_heads: int,
        skip: Tensor | None = None,
    ) -> Tensor:
        step, heads, key_dim = self._recurrence, gates.shape[2], states.shape[1]
        value_dim = (qkv.shape[1] - 2 * key_heads * key_dim) // heads
        sequences, blocks = step.tables.shape
        out, tile = qkv.new_empty(step.tokens, heads, value_dim), tiles.delta_rule()
        operands = (
            qkv, skip, states, out, step.query_starts, step.starts, step.replays, step.drafts,
            step.tables, step.tokens, first_row, step.spare, blocks, step.block_stride,
            key_heads, heads, key_dim, value_dim,
        )  # fmt: skip
        if step.longest_query > 1 + step.spare:
            self._prefills = self._prefills or Prefills(step, tiles.chunks(key_dim, qkv.dtype))
            prepared = self._prefills.prepare(qkv, gates, key_heads, key_dim, self._delta)
            self._prefills.scan((*operands, *prepared), heads, key_dim, value_dim)
        _scan_tokens[(sequences, heads, triton.cdiv(value_dim, tile.rows))](
            gates, *operands, triton.next_power_of_2(key_dim), tile.rows, tile.stages, self._delta,
            num_warps=tile.warps,
        )  # fmt: skip
        return out


class SelectiveScan(DeltaRule):
    """The same recurrence, with whole values in place of their deltas, and queries that are not scaled."""

    _delta = False
