"""The loop of every attention kernel, which walks a sequence's keys with a running softmax, in base 2."""

import math

import triton
import triton.language as tl

from hotseat_kernels.triton.kv_numbers import load_kv

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def nothing_yet(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # The top score starts finite, since a row's window may begin after the first tile, and inf - inf is NaN.
    top = tl.full([q.shape[0]], -1e30, tl.float32)
    return tl.zeros(q.shape, tl.float32), top, tl.zeros([q.shape[0]], tl.float32)


@triton.jit
def scan(
    so_far: tl.tuple,
    q: tl.tensor,
    own: tl.tensor,
    last: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    ROW: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    biases: tl.tensor = None,
    REACH: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Attends each row of `q` to the positions from `start` to its `last`, which lies before `stop`.

    A `WINDOW` counts back from the row's `own` position. Without a `table`, a position is its row of keys.
    `biases` points to the middle of a head's biases by distance.
    `so_far` and the result are the weighted sum of values, the top score, and the sum of weights relative to
    that score. Unless `MASKED`, the positions are whole tiles, and every row sees them all.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    weighted, top, mass = so_far
    for first in range(start, stop, KEYS):
        positions = first + tl.arange(0, KEYS)
        written = positions < stop if MASKED else tl.full([KEYS], True, tl.int1)
        if table is None:
            rows = positions.to(tl.int64)
        else:
            rows = (
                tl.load(table + positions // BLOCK_SIZE, written, 0) * BLOCK_STRIDE + positions % BLOCK_SIZE
            )
        at = rows[:, None] * ROW + dims
        # Unwritten rows are never loaded: a weight of zero would not cancel their NaN.
        real = written[:, None] & (dims < DIM)
        k = load_kv(keys + at, real, q.dtype)
        # Without "ieee", float32 would be rounded to TF32. It changes nothing for 16-bit types.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if biases is not None:
            scores += (
                tl.load(biases + tl.minimum(tl.maximum(positions[None, :] - own, -REACH), REACH)) * LOG2_E
            )
        if MASKED:
            visible = positions[None, :] <= last
            if WINDOW:
                visible &= positions[None, :] > own - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        v = load_kv(values + at, real, q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        top = new_top
    return weighted, top, mass
