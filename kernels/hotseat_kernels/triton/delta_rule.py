"""The gated delta rule, and Mamba-2's selective scan. A program takes one sequence, head and run of values.

It keeps that part of the state in registers and goes token by token, in a prefill too.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Recurrence
from hotseat_kernels.triton import tiles


@triton.jit(do_not_specialize=["tokens", "first_row"])
def _delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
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
    dims, run = tl.arange(0, WIDTH), tl.program_id(2) * RUN + tl.arange(0, RUN)
    is_key, is_value = dims < KEY_DIM, run < VALUE_DIM
    own = first_row + head * VALUE_DIM + run
    blocks = tl.load(tables + sequence * BLOCKS + own // BLOCK_STRIDE, is_value, 0)
    stored = states + (blocks * BLOCK_STRIDE + own % BLOCK_STRIDE)[:, None] * KEY_DIM + dims[None, :]
    real = is_value[:, None] & is_key[None, :]
    state = tl.load(stored, real & (tl.load(starts + sequence) > 0), 0.0)

    first_token = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - first_token).to(tl.int32)
    replayed = tl.load(replays + sequence).to(tl.int32)
    kept = count - tl.load(drafts + sequence).to(tl.int32)
    key_head = head // (HEADS // KEY_HEADS)
    for index in tl.range(replayed + count, num_stages=STAGES):
        at = tl.where(index < replayed, tokens + sequence * SPARE + index, first_token + index - replayed)
        source = qkv + at * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        q = _vector(source + key_head * KEY_DIM + dims, is_key, DELTA)
        k = _vector(source + (KEY_HEADS + key_head) * KEY_DIM + dims, is_key, DELTA)
        v = tl.load(source + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + run, is_value, 0.0).to(tl.float32)
        state *= tl.load(gates + at * 2 * HEADS + head)
        if DELTA:
            v -= tl.sum(state * k, 1)
        state += (v * tl.load(gates + (at * 2 + 1) * HEADS + head))[:, None] * k
        read = tl.sum(state * q, 1)
        if DELTA:
            read *= KEY_DIM**-0.5
        tl.store(out + (at * HEADS + head) * VALUE_DIM + run, read, is_value & (index >= replayed))
        if index + 1 == replayed + kept:
            tl.store(stored, state, real)


@triton.jit
def _vector(source: tl.tensor, real: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    x = tl.load(source, real, 0.0).to(tl.float32)
    if UNIT:
        x *= tl.rsqrt(tl.sum(x * x, 0) + 1e-6)
    return x[None, :]


class DeltaRule:
    _delta = True

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = recurrence

    def __call__(self, qkv: Tensor, gates: Tensor, states: Tensor, first_row: int, key_heads: int) -> Tensor:
        step, heads, key_dim = self._recurrence, gates.shape[2], states.shape[1]
        value_dim = (qkv.shape[1] - 2 * key_heads * key_dim) // heads
        sequences, blocks = step.tables.shape
        out, tile = qkv.new_empty(step.tokens, heads, value_dim), tiles.delta_rule()
        _delta_rule[(sequences, heads, triton.cdiv(value_dim, tile.rows))](
            qkv, gates, states, out, step.query_starts, step.starts, step.replays, step.drafts, step.tables,
            step.tokens, first_row, step.spare, blocks, step.block_stride,
            key_heads, heads, key_dim, value_dim, triton.next_power_of_2(key_dim), tile.rows, tile.stages,
            self._delta, num_warps=tile.warps,
        )  # fmt: skip
        return out


class SelectiveScan(DeltaRule):
    """The same recurrence, with whole values in place of their deltas, and queries and keys as they come."""

    _delta = False
