"""Paged attention, which reads the cache where it lies. A task is a token's group of heads."""

import math

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface import Attend, Paging
from hotseat_kernels.reference import attention as reference_attention
from hotseat_kernels.reference import linear as reference_linear

# From this many queries the reference is faster, since it reads the keys once for them all. On a CPU without
# bfloat16 instructions, it is faster only if the context is also longer than this.
_LONG_QUERY, _LONG_CONTEXT = 128, 256


def attention(paging: Paging) -> Attend:
    if paging.longest_query >= _LONG_QUERY and (
        reference_linear.CPU_HAS_BFLOAT16 or paging.lengths.max() > _LONG_CONTEXT
    ):
        return reference_attention.Attention(paging)
    # For each token: the length of its sequence up to and including it, and where its block table begins.
    ends, table_starts = paging.lengths, paging.table_starts
    if paging.longest_query > 1:
        owners = torch.repeat_interleave(paging.query_starts.diff())
        ends = (ends - paging.query_starts[1:])[owners] + torch.arange(1, len(owners) + 1)
        table_starts = table_starts[owners]
    # A window counts back from there, even if the token sees on to the end of its image.
    starts = (ends - paging.window).clamp_(min=0) if paging.window else None
    if paging.last_seen is not None:
        ends = paging.last_seen + 1
    positions = int(ends.sum())

    def attend(
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        cap: float,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        out, (tokens, heads, dim), kv_heads = torch.empty_like(queries), queries.shape, keys.shape[1]
        _attend(
            positions * heads * dim,
            queries,
            keys,
            values,
            sinks,
            kv_scales,
            starts,
            ends,
            table_starts,
            paging.tables,
            out,
            tokens,
            paging.block_stride,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            dim=dim,
            block_size=paging.block_size,
            scale=scale,
            cap=cap,
        )
        return out

    return attend


@Kernel
def _attend(
    code: Code,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    sinks: Pointer | None,
    kv_scales: Pointer | None,
    starts: Pointer | None,
    ends: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    out: Pointer,
    tokens: Value,
    block_stride: Value,
    *,
    kv_heads: int,
    group: int,
    dim: int,
    block_size: int,
    scale: float,
    cap: float,
) -> None:
    """An online softmax, a block at a time. Each head keeps its highest score, and sums relative to it."""
    width = kv_heads * dim
    wide, sums = code.scratch(group * dim), code.scratch(group * dim)
    highest, totals = code.scratch(group), code.scratch(group)
    scores, block_keys, block_values = (code.scratch(block_size * size) for size in (1, dim, dim))
    for task in code.tasks(tokens * kv_heads):
        token, kv_head = task // kv_heads, task % kv_heads
        end, table, own = ends[token], tables + table_starts[token], task * (group * dim)
        start = code.integer(0) if starts is None else starts[token]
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
                scores.store(code.full(-math.inf, block_size))
                for i in code.range(0, count):
                    (scores + i).store((query * (block_keys + i * dim).load(dim)).sum())
                row = scores.load(block_size)
                if cap:
                    row = (row * (2 / cap)).sigmoid() * (2 * cap) - cap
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
