"""Paged attention. Decodes go a token at a time, and prefills as is fastest on this machine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from hotseat_kernels.cpu.attention.runs import QUERIES, Run, RunAttention
from hotseat_kernels.cpu.attention.tokens import Layer, attend_tokens
from hotseat_kernels.cpu.choice import ByRows, choose
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface.attention import Attend, Paging
from hotseat_kernels.reference.attention import Attention as TorchAttention

# A layer with fewer numbers in a token's queries is too small to repay the timing.
LEAST_TIMED = 256
# Up to this many queries usually go a token at a time. In a small layer, only many repay more compiling.
_FEW, _FEW_IF_SMALL = 16, 128
# A sample's queries follow this many cached tokens.
_SAMPLE_PAST = 256

_Prepare = Callable[[Paging], Attend]


@dataclass(frozen=True)
class PagedAttention:
    """One step's attention. It prepares a candidate when the first layer has chosen it."""

    paging: Paging
    _prepared: dict[_Prepare, Attend] = field(default_factory=dict)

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
        paging = self.paging
        layer = _layer(paging, queries, keys, scale, cap)
        # A decode asks too, so that a worker's first step does the timing.
        chosen = _choose(queries.dtype, keys.dtype, keys.shape[1], layer)
        prepare = chosen[paging.longest_query] if paging.longest_query > paging.width else by_tokens
        if prepare not in self._prepared:
            self._prepared[prepare] = prepare(paging)
        return self._prepared[prepare](queries, keys, values, scale, cap, sinks, kv_scales)


class _Ours:
    """Attends a token at a time, except for prefills if they go `by_runs`.

    If every sequence has one token, it reads no tensor's numbers on the host, so the step can be replayed.
    """

    def __init__(self, paging: Paging, *, by_runs: bool) -> None:
        self._paging, self._runs = paging, dict[int, Tensor]()
        # This many sequences go a token at a time.
        self._first = paging.decodes if by_runs else paging.lengths.shape[0]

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
        paging, out, (_, heads, dim) = self._paging, torch.empty_like(queries), queries.shape
        layer = _layer(paging, queries, keys, scale, cap)
        work = paging.tables.shape[0] * paging.block_size * paging.longest_query * heads * dim
        operands = (
            queries, keys, values, sinks, kv_scales, paging.last_seen, paging.tables, out,
            paging.block_stride, keys.shape[1],
        )  # fmt: skip
        single = paging.longest_query == 1 and queries.shape[0] == self._first == paging.lengths.shape[0]
        lengths, table_starts = (paging.lengths, paging.table_starts) if single else self._by_token
        if tokens := lengths.shape[0]:
            attend_tokens(work, *operands, lengths, table_starts, tokens, layer=layer)
        if tokens < queries.shape[0]:
            if (runs := self._runs.get(layer.group)) is None:
                runs = self._runs[layer.group] = self._runs_of(layer.group)
            _attend_runs(work, *operands, runs, runs.shape[0], layer=layer)
        return out

    @functools.cached_property
    def _by_token(self) -> tuple[Tensor, Tensor]:
        """For each token: its sequence's length up to and including it, and where its block table begins."""
        paging = self._paging
        owners = torch.repeat_interleave(paging.query_starts[: self._first + 1].diff())
        lengths = (paging.lengths - paging.query_starts[1:])[owners] + torch.arange(1, len(owners) + 1)
        return lengths, paging.table_starts[owners]

    def _runs_of(self, group: int) -> Tensor:
        """A run has all heads of a group, token after token.

        It holds its first query, its size, its tokens' lengths less their indices, and its table's start.
        """
        paging = self._paging
        ends = pairwise(paging.query_starts.tolist())
        sequences = [*zip(ends, paging.lengths.tolist(), paging.table_starts.tolist(), strict=True)]
        # Later queries see more keys, and go first so that the threads end together.
        return torch.tensor([
            (first, min(stop * group - first, QUERIES), length - stop + 1, table)
            for (start, stop), length, table in sequences[self._first :]
            for first in reversed(range(start * group, stop * group, QUERIES))
        ])  # fmt: skip


by_tokens: _Prepare = functools.partial(_Ours, by_runs=False)
by_runs: _Prepare = functools.partial(_Ours, by_runs=True)


def _layer(paging: Paging, queries: Tensor, keys: Tensor, scale: float, cap: float) -> Layer:
    (_, heads, dim), kv_heads = queries.shape, keys.shape[1]
    return Layer(heads // kv_heads, dim, paging.block_size, paging.window, scale, cap)


@functools.cache
def _choose(dtype: torch.dtype, kv_dtype: torch.dtype, kv_heads: int, layer: Layer) -> ByRows[_Prepare]:
    def sample(prepare: _Prepare, count: int) -> tuple[Callable[[], object], int]:
        length, size = _SAMPLE_PAST + count, layer.block_size
        lengths, starts, tables = (
            torch.tensor(own) for own in ([length], [0, count], range(length // size + 1))
        )
        paging = Paging(lengths, starts, starts[:1], tables, int(count == 1), count, size, size, layer.window)
        queries = torch.ones(count, layer.group, layer.dim, dtype=dtype)
        cache = torch.ones(length, 1, layer.dim).to(kv_dtype)
        return functools.partial(prepare(paging), queries, cache, cache, layer.scale, layer.cap), 1

    def usual(few: int, count: int) -> str:
        return "tokens" if count <= few else "runs" if "runs" in found else "torch"

    found: dict[str, _Prepare] = {"torch": TorchAttention, "tokens": by_tokens}
    if not layer.dim % QUAD:
        found["runs"] = by_runs
    if kv_heads * layer.group * layer.dim < LEAST_TIMED:
        return choose(layer, found, functools.partial(usual, _FEW_IF_SMALL), None)
    shape = "paged attention", dtype, kv_dtype, layer.group, layer.dim, bool(layer.cap)
    chosen = choose(shape, found, functools.partial(usual, _FEW), sample)
    # This compiles now what a prefill would otherwise wait for.
    if by_runs in chosen.chosen:
        sample(by_runs, 2)[0]()
    return chosen


@Kernel
def _attend_runs(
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
    runs: Pointer,
    count: Value,
    *,
    layer: Layer,
) -> None:
    """A task is a run with one KV head."""
    group, dim, block_size = layer.group, layer.dim, layer.block_size

    def run(fields: Pointer, kv_head: Value) -> Run:
        first, size, lead, table = (fields[i] for i in range(4))

        def head(index: Value) -> Value:
            return kv_head * group + (first + index) % group

        def place(index: Value) -> Value:
            return ((first + index) // group * kv_heads * group + head(index)) * dim

        def query(index: Value) -> Value:
            scaled = (queries + place(index)).load(dim) * layer.scale
            return scaled if kv_scales is None else scaled * kv_scales[kv_head]

        def seen(index: Value) -> tuple[Value, Value]:
            token = (first + index) // group
            return layer.seen(lead + token, last_seen, token)

        def offset(position: Value) -> Value:
            row = tables[table + position // block_size] * block_stride + position % block_size
            return (row * kv_heads + kv_head) * dim

        def store(index: Value, mean: Value) -> None:
            (out + place(index)).store(mean if kv_scales is None else mean * kv_scales[kv_head + kv_heads])

        return Run(size, query, (lambda index: sinks[head(index)]) if sinks else None, seen, offset, store)

    attend = RunAttention(code, keys, values, dim, layer.cap)
    for task in code.tasks(count * kv_heads):
        attend(run(runs + task // kv_heads * 4, task % kv_heads))
