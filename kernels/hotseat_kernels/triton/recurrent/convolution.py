"""The short convolution and the gates. A program takes the columns that a few rows of the cache hold.

A sequence's recent inputs are both read and replaced. So one program takes them, with the replays and the
first tokens, which are all that read them. Further programs take the rest of the prefills' tokens.
"""

from functools import cached_property

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.recurrence import Convolution, Recurrence
from hotseat_kernels.triton.recurrent.addressing import cache_row, extent_of, input_row

# A program takes this many inputs at a time, and this many of the prefills' tokens in all.
_INPUTS, _PREFILL_TOKENS = tl.constexpr(4), tl.constexpr(32)
# It takes this many rows of each input, and has a warp for each.
_ROWS = tl.constexpr(4)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Time steps are often tiny, and `1 + small` would round most of their digits away.
    series = small * (1 - small * (1 / 2 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["tokens", "sequences", "first_row"])
def _convolve(
    entered: tl.tensor,
    rates_and_steps: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    query_starts: tl.tensor,
    starts: tl.tensor,
    replays: tl.tensor,
    drafts: tl.tensor,
    tables: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    first_row: tl.int32,
    least_step: tl.float32,
    most_step: tl.float32,
    SPARE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ENTERED: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    GATE_INPUTS: tl.constexpr,
    INPUT_ROWS: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    FIRST_TOKENS: tl.constexpr,
) -> None:
    # A tile is [inputs, rows, dims].
    program, own = tl.program_id(0).to(tl.int64), tl.arange(0, _INPUTS)[:, None, None]
    row = tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)[None, :, None]
    # If a thread takes four numbers of any type, tiles need not pass through shared memory to be added.
    dims = tl.multiple_of(tl.max_contiguous(tl.arange(0, WIDTH), min(WIDTH, 4)), 4)[None, None, :]
    columns = row * KEY_DIM + dims
    is_channel = (dims < KEY_DIM) & (columns < CHANNELS)
    is_gate = (dims < KEY_DIM) & (columns >= CHANNELS) & (columns < CHANNELS + GATE_INPUTS)
    has_gates = (tl.program_id(1) + 1) * _ROWS * KEY_DIM > CHANNELS
    if rates_and_steps is None:
        gate_inputs, gate_stride = entered + columns, ENTERED
    else:
        gate_inputs, gate_stride = rates_and_steps + columns - CHANNELS, GATE_INPUTS

    has_sequence = program < sequences
    sequence = tl.where(has_sequence, program, 0)
    extent = extent_of(sequence, query_starts, replays, drafts, tokens, SPARE)
    if has_sequence & (extent.tokens == 0):
        return
    table, start = tables + sequence * BLOCKS, tl.load(starts + sequence).to(tl.int32)
    # The recent inputs begin `TAPS - 1` before the first replay.
    recent, is_row = first_row + row + (TAPS - 1) * INPUT_ROWS, row < INPUT_ROWS
    if has_sequence:
        count = extent.replays + tl.minimum(extent.tokens, FIRST_TOKENS)
    else:
        count = tl.minimum(tokens - (program - sequences) * _PREFILL_TOKENS, _PREFILL_TOKENS).to(tl.int32)
    for first in range(0, count, _INPUTS):
        index = first + own
        # An offset counts from the sequence's first token, and is negative for its recent inputs.
        if has_sequence:
            at, offset, real = input_row(extent, index), index - extent.replays, index < count
        else:
            at = (program - sequences) * _PREFILL_TOKENS + index
            offset = tl.load(offsets + at, index < count, 0).to(tl.int32)
            real = offset >= FIRST_TOKENS
        total = tl.zeros((_INPUTS, _ROWS, WIDTH), tl.float32)
        for back in tl.static_range(TAPS - 1, -1, -1):
            is_new = real & (offset >= back)
            x = tl.load(entered + (at - back) * ENTERED + columns, is_new & is_channel, 0.0).to(tl.float32)
            if has_sequence:
                is_old = real & (offset < back) & (start + offset >= back) & is_row
                old = cache_row(table, recent + (index - back) * INPUT_ROWS, is_old, BLOCK_STRIDE)
                x += tl.load(states + old * KEY_DIM + dims, is_old & (is_channel | is_gate), 0.0)
            total += x * tl.load(taps + columns * TAPS + (TAPS - 1 - back), is_channel, 0.0)
        if bias is not None:
            total += tl.load(bias + columns, is_channel, 0.0)
        total = tl.where(is_channel, total * tl.sigmoid(total), 0.0)
        if tl.program_id(1) * _ROWS < UNIT_HEADS:
            squares = tl.sum(total * total, 2, keep_dims=True)
            total *= tl.where(row < UNIT_HEADS, tl.rsqrt(squares + 1e-6), 1.0)
        tl.store(qkv + at * CHANNELS + columns, total, real & is_channel)

        if has_gates:
            x += tl.load(gate_inputs + at * gate_stride, real & (offset >= 0) & is_gate, 0.0).to(tl.float32)
            head = columns - (CHANNELS + GATE_INPUTS - HEADS)
            is_step = is_gate & (head >= 0)
            step = _softplus(x + tl.load(step_bias + head, is_step, 0.0))
            step = tl.minimum(tl.maximum(step, least_step), most_step)
            decay = -step * tl.exp(tl.load(log_decay + head, is_step, 0.0))
            tl.store(gates + at * 2 * HEADS + head, decay, real & is_step)
            rates = gates + (at * 2 + 1) * HEADS + columns - CHANNELS
            rate = step if rates_and_steps is None else tl.sigmoid(x)
            tl.store(rates, rate, real & is_gate & (columns < CHANNELS + HEADS))

    # Each recent input is replaced by a later one, so none is overwritten before it has been read.
    for first in range(1 - TAPS, tl.where(has_sequence, SPARE, 1 - TAPS), _INPUTS):
        index = first + own
        offset, real = extent.kept + index - extent.replays, (index < SPARE) & is_row
        is_new = real & (offset >= 0) & (offset < extent.tokens)
        is_old, at = real & (offset < 0) & (start + offset >= 0), extent.first_token.to(tl.int64) + offset
        old = cache_row(table, recent + (extent.kept + index) * INPUT_ROWS, is_old, BLOCK_STRIDE)
        x = tl.load(states + old * KEY_DIM + dims, is_old & (is_channel | is_gate), 0.0)
        x += tl.load(entered + at * ENTERED + columns, is_new & is_channel, 0.0).to(tl.float32)
        if has_gates:
            x += tl.load(gate_inputs + at * gate_stride, is_new & is_gate, 0.0).to(tl.float32)
        tl.debug_barrier()
        new = cache_row(table, recent + index * INPUT_ROWS, real, BLOCK_STRIDE)
        tl.store(states + new * KEY_DIM + dims, x, real & (dims < KEY_DIM))


class Convolve:
    """Finds each token's place in its sequence once, for all layers."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = recurrence

    def __call__(
        self,
        entered: Tensor,
        rates_and_steps: Tensor | None,
        layer: Convolution,
        states: Tensor,
        first_row: int,
    ) -> tuple[Tensor, Tensor]:
        step, key_dim = self._recurrence, states.shape[1]
        (sequences, blocks), channels, heads = step.tables.shape, len(layer.taps), len(layer.log_decay)
        gate_inputs = heads if rates_and_steps is None else 2 * heads
        inputs, rows = step.tokens + sequences * step.spare, triton.cdiv(channels + gate_inputs, key_dim)
        qkv, gates = entered.new_empty(inputs, channels), states.new_empty(inputs, 2, heads)
        first_tokens = max(step.taps - 1, 1 + step.spare)
        further = triton.cdiv(step.tokens, _PREFILL_TOKENS.value) if step.longest_query > first_tokens else 0
        _convolve[(sequences + further, triton.cdiv(rows, _ROWS.value))](
            entered, rates_and_steps, layer.taps, layer.bias, layer.log_decay, layer.step_bias, states,
            qkv, gates, step.query_starts, step.starts, step.replays, step.drafts, step.tables,
            # Only the further programs read the offsets.
            self._offsets if further else step.query_starts,
            step.tokens, sequences, first_row, layer.least_step, layer.most_step,
            step.spare, blocks, step.block_stride, entered.shape[1], channels, heads, gate_inputs, rows,
            layer.unit_heads, key_dim, triton.next_power_of_2(key_dim), step.taps, first_tokens,
            # Left to itself, ptxas stops at 128 registers for sm_100, and spills.
            num_warps=_ROWS.value, maxnreg=168,
        )  # fmt: skip
        return qkv, gates

    @cached_property
    def _offsets(self) -> Tensor:
        return self._recurrence.places()[1]
