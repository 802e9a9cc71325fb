"""Where the recurrent kernels find a sequence's inputs and its state."""

from typing import NamedTuple

import triton
import triton.language as tl


class Extent(NamedTuple):
    """A sequence's inputs in a step, which are its replays and then its tokens."""

    first_replay: tl.tensor
    first_token: tl.tensor
    replays: tl.tensor
    tokens: tl.tensor
    # How many inputs the state takes in. The rest are drafts.
    kept: tl.tensor


@triton.jit
def extent_of(
    sequence: tl.tensor,
    query_starts: tl.tensor,
    replays: tl.tensor,
    drafts: tl.tensor,
    tokens: tl.tensor,
    SPARE: tl.constexpr,
) -> Extent:
    first = tl.load(query_starts + sequence).to(tl.int32)
    count = tl.load(query_starts + sequence + 1).to(tl.int32) - first
    replayed = tl.load(replays + sequence).to(tl.int32)
    kept = replayed + count - tl.load(drafts + sequence).to(tl.int32)
    return Extent(tokens + sequence.to(tl.int32) * SPARE, first, replayed, count, kept)


@triton.jit
def input_row(extent: Extent, index: tl.tensor) -> tl.tensor:
    """Where a sequence's input with this index lies among those of the step."""
    first = tl.where(index < extent.replays, extent.first_replay, extent.first_token - extent.replays)
    return (first + index).to(tl.int64)


@triton.jit
def cache_row(table: tl.tensor, row: tl.tensor, real: tl.tensor, BLOCK_STRIDE: tl.constexpr) -> tl.tensor:
    """Where this row of a sequence's state lies in the cache."""
    return tl.load(table + row // BLOCK_STRIDE, real, 0) * BLOCK_STRIDE + row % BLOCK_STRIDE
