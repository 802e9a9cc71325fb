"""Paged attention for decodes, which reads the cache where it lies. A task is a token's group of heads."""

import math
from dataclasses import dataclass

from hotseat_kernels.cpu.attention.runs import capped
from hotseat_kernels.cpu.host import LANES
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel


@dataclass(frozen=True)
class Layer:
    """What both kernels for paged attention are compiled for."""

    group: int
    dim: int
    block_size: int
    window: int
    scale: float
    cap: float

    def seen(self, length: Value, last_seen: Pointer | None, token: Value) -> tuple[Value, Value]:
        """The first position that a token sees, and the end. `length` counts up to and including it."""
        start = (length - self.window).at_least(0) if self.window else length.code.integer(0)
        return start, length if last_seen is None else last_seen[token] + 1


@Kernel
def attend_tokens(
    code: Code,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    sinks: Pointer | None,
    kv_scales: Pointer | None,
    last_seen: Pointer | None,
    tables: Pointer,
    out: Pointer,
    block_stride: Value,
    kv_heads: Value,
    lengths: Pointer,
    table_starts: Pointer,
    tokens: Value,
    *,
    layer: Layer,
) -> None:
    """An online softmax, a block at a time. Each head keeps its highest score, and sums relative to it."""
    group, dim, block_size, scale, cap = layer.group, layer.dim, layer.block_size, layer.scale, layer.cap
    width, slots = kv_heads * dim, block_size + -block_size % QUAD
    wide, sums = code.scratch(group * dim), code.scratch(group * dim)
    highest, totals = code.scratch(group), code.scratch(group)
    scores, block_keys, block_values = (code.scratch(slots * size) for size in (1, dim, dim))
    for task in code.tasks(tokens * kv_heads):
        token, kv_head = task // kv_heads, task % kv_heads
        table, own = tables + table_starts[token], task * (group * dim)
        start, end = layer.seen(lengths[token], last_seen, token)
        for head in code.range(0, group):
            query = (queries + own + head * dim).load(dim) * scale
            (wide + head * dim).store(query if kv_scales is None else query * kv_scales[kv_head])
            (sums + head * dim).store(code.full(0.0, dim))
            # A sink is a first score, whose value is zero.
            (highest + head).store(code.full(-math.inf) if sinks is None else sinks[kv_head * group + head])
            (totals + head).store(code.full(0.0 if sinks is None else 1.0))
        last = (end - 1) // block_size
        for entry in code.range(start // block_size, last + 1):
            first = (start - entry * block_size).at_least(0)
            count = (end - entry * block_size).at_most(block_size) - first
            rows = (table[entry] * block_stride + first) * width + kv_head * dim
            ahead = table[(entry + 1).at_most(last)] * block_stride * width + kv_head * dim
            for i in code.range(0, count):
                for half, block in ((keys, block_keys), (values, block_values)):
                    (block + i * dim).store((half + rows + i * width).load(dim))
                    for line in range(0, dim, 64 // half.dtype.itemsize):
                        (half + ahead + i * width + line).prefetch()
            for head in code.range(0, group):
                query = (wide + head * dim).load(dim)
                for i in code.range(0, count, QUAD):
                    own_keys = [block_keys + (i + j).at_most(count - 1) * dim for j in range(QUAD)]
                    (scores + i).store(Value.sums([_dot(query, key, dim) for key in own_keys]))
                row = capped(scores.load(slots), cap)
                row = row.unless(row.like((count - 1).as_float()) < code.lane_numbers(slots), -math.inf)
                before = highest[head]
                high = row.max().at_least(before)
                scores.store((row - high).exp())
                fade = (code.full(0.0, 1) + before - high).exp().sum()
                summed, total = Variable((sums + head * dim).load(dim) * fade), Variable(totals[head] * fade)
                for i in code.range(0, count):
                    summed.now += (block_values + i * dim).load(dim) * scores[i]
                    total.now += scores[i]
                (sums + head * dim).store(summed.now)
                (highest + head).store(high)
                (totals + head).store(total.now)
        for head in code.range(0, group):
            mean = (sums + head * dim).load(dim) / totals[head]
            (out + own + head * dim).store(
                mean if kv_scales is None else mean * kv_scales[kv_head + kv_heads]
            )


def _dot(query: Value, key: Pointer, dim: int) -> Value:
    """Returns a vector whose sum is the product."""
    lanes = math.gcd(dim, LANES)
    first, *others = (
        query.lanes(range(at, at + lanes)) * (key + at).load(lanes) for at in range(0, dim, lanes)
    )
    return sum(others, first)
