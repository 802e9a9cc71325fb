"""Attention over packed sequences, by torch or in runs, whichever is faster on this machine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotseat_kernels.cpu.attention.paged import LEAST_TIMED
from hotseat_kernels.cpu.attention.runs import QUERIES, Run, RunAttention
from hotseat_kernels.cpu.choice import ByRows, choose
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.panels import COLUMNS
from hotseat_kernels.cpu.rope_write import rope_write
from hotseat_kernels.interface.attention import AttendPacked, HeadNorms, PackedHeads, Packing, Rotation
from hotseat_kernels.reference import packed_attention as reference

_Prepare = Callable[[Packing], AttendPacked]


@dataclass(frozen=True)
class PackedAttention:
    """One step's attention. It prepares a candidate when the first layer has chosen it."""

    packing: Packing
    _prepared: dict[_Prepare, AttendPacked] = field(default_factory=dict)

    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        packing = self.packing
        # torch pays for each sequence, so their mean length says more than the longest.
        prepare = _choose(qkv.dtype, heads, packing.causal, packing.window)[
            len(qkv) // (len(packing.starts) - 1)
        ]
        if prepare not in self._prepared:
            self._prepared[prepare] = prepare(packing)
        return self._prepared[prepare](qkv, heads, rotation, norms, sinks, biases)


class ByRuns:
    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        ends = list(pairwise(packing.starts.tolist()))
        # For each run of queries: its first token, and its sequence's first token and end.
        runs = [(first, start, stop) for start, stop in ends for first in range(start, stop, QUERIES)]
        self._runs = torch.tensor(runs)
        self._scores = sum((stop - start) ** 2 for start, stop in ends)

    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        packing, dim = self._packing, heads.head_dim
        queries, keys, values = reference.split_heads(qkv, heads, rotation, norms, rope_write)
        out, reach = qkv.new_empty(len(qkv), heads.heads * dim), 0
        if biases is not None:
            # In this order and with these edges, a key's biases for a panel's queries lie side by side.
            biases, reach = (
                pad(biases.flip(1), (COLUMNS, COLUMNS), "replicate"),
                biases.shape[1] // 2 + COLUMNS,
            )
        # The kernel is given each one's first row, and finds the others by the stride.
        _attend(
            self._scores * heads.heads * dim, queries[0], keys[0], values[0], sinks, biases, self._runs, out,
            len(self._runs), queries.stride(0), keys.stride(0),
            shape=_Shape(heads, packing.causal, packing.window, reach),
        )  # fmt: skip
        return out


@functools.cache
def _choose(dtype: torch.dtype, heads: PackedHeads, causal: bool, window: int) -> ByRows[_Prepare]:
    def sample(prepare: _Prepare, count: int) -> tuple[Callable[[], object], int]:
        qkv = torch.ones(count, (heads.heads + 2 * heads.kv_heads) * heads.head_dim, dtype=dtype)
        return functools.partial(
            prepare(Packing(torch.tensor([0, count]), count, causal, window)), qkv, heads
        ), 1

    found: dict[str, _Prepare] = {"torch": reference.PackedAttention}
    if not heads.head_dim % QUAD:
        found["runs"] = ByRuns
    usual, timed = [*found][-1], heads.heads * heads.head_dim >= LEAST_TIMED
    shape = "packed attention", dtype, heads, causal, window
    return choose(shape, found, lambda _: usual, sample if timed else None)


@dataclass(frozen=True)
class _Shape:
    heads: PackedHeads
    causal: bool
    window: int
    # A head's row of biases has this many on each side of its middle.
    reach: int

    def seen(self, token: Value, start: Value, end: Value) -> tuple[Value, Value]:
        """Of its sequence's keys from `start` to `end`, those that a token sees."""
        if self.window:
            start, end = start.at_least(token - (self.window - 1)), end.at_most(token + self.window)
        return start, token + 1 if self.causal else end


@Kernel
def _attend(
    code: Code,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    sinks: Pointer | None,
    biases: Pointer | None,
    runs: Pointer,
    out: Pointer,
    count: Value,
    query_row: Value,
    key_row: Value,
    *,
    shape: _Shape,
) -> None:
    """A task is a run with one head."""
    heads, dim, reach = shape.heads.heads, shape.heads.head_dim, shape.reach

    def run(fields: Pointer, head: Value) -> Run:
        (first, start, end), kv_head = (fields[i] for i in range(3)), head // (heads // shape.heads.kv_heads)

        def biased(table: Pointer, at: Value, key: Value) -> Value:
            entry = (first + at - key + reach).at_least(0).at_most(2 * reach + 1 - COLUMNS)
            return (table + head * (2 * reach + 1) + entry).load(COLUMNS)

        return Run(
            size=(end - first).at_most(QUERIES),
            query=lambda i: (queries + (first + i) * query_row + head * dim).load(dim) * shape.heads.scale,
            sink=(lambda _: sinks[head]) if sinks else None,
            seen=lambda i: shape.seen(first + i, start, end),
            offset=lambda key: key * key_row + kv_head * dim,
            store=lambda i, mean: (out + ((first + i) * heads + head) * dim).store(mean),
            biases=functools.partial(biased, biases) if biases else None,
        )

    attend = RunAttention(code, keys, values, dim, shape.heads.cap)
    for task in code.tasks(count * heads):
        attend(run(runs + task // heads * 3, task % heads))
