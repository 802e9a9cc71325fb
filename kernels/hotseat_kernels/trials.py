"""Random inputs for each kernel at a model's shapes, and the measure of how far two results are apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from hotseat_kernels.interface import Kernels, Paging

# A few roundings' worth. A wrong index or mask gives errors near 1.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_TOKENS = 5

# Runs one operation of a set of kernels, on the same inputs each time, and returns all that it wrote.
Trial = Callable[[Kernels], Sequence[Tensor]]


@dataclass(frozen=True)
class Shapes:
    dtype: torch.dtype
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    block_stride: int
    rotary: bool


class Trials:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self._shapes = shapes
        self._device = device
        self._random = torch.Generator().manual_seed(0)

    def each(self) -> dict[str, Trial]:
        return {
            "add_norm": self.add_norm(),
            "gate": self.gate(),
            "rope_write": self.rope_write(),
            "decode attention": self.attention([(1, 1), (1, 150), (1, 32)]),
            "prefill attention": self.attention([(70, 90), (3, 3)]),
        }

    def add_norm(self) -> Trial:
        hidden = self._shapes.hidden
        residual, update, weight = (
            self._normal(_TOKENS, hidden),
            self._normal(_TOKENS, hidden),
            self._normal(hidden),
        )
        return lambda kernels: kernels.add_norm(residual, update, 0.3, weight, 1e-2)

    def gate(self) -> Trial:
        gate_up = self._normal(_TOKENS, 2 * self._shapes.inner)
        return lambda kernels: [kernels.gate(gate_up)]

    def rope_write(self) -> Trial:
        shapes = self._shapes
        qkv = self._normal(_TOKENS, (shapes.heads + 2 * shapes.kv_heads) * shapes.head_dim)
        angles = self._normal(_TOKENS, shapes.head_dim // 2).float() * math.tau
        rotation = (angles.cos(), angles.sin()) if shapes.rotary else None
        rows = torch.randperm(2 * _TOKENS, generator=self._random)[:_TOKENS].to(self._device)
        before = self._normal(2 * _TOKENS, shapes.kv_heads, shapes.head_dim)

        def trial(kernels: Kernels) -> list[Tensor]:
            keys, values = before.clone(), before.clone()
            return [kernels.rope_write(qkv, rotation, keys, values, rows), keys, values]

        return trial

    def attention(self, sequences: list[tuple[int, int]]) -> Trial:
        """`sequences` holds each one's queries and length, decodes first. Every unwritten row is NaN."""
        shapes, size = self._shapes, self._shapes.block_size
        counts, lengths = zip(*sequences, strict=True)
        table_starts = list(accumulate((-(-length // size) for length in lengths), initial=0))
        tables = 1 + torch.randperm(table_starts[-1], generator=self._random)
        head_shape = (shapes.kv_heads, shapes.head_dim)
        all_rows = len(tables) * shapes.block_stride + 2 * size
        cache = torch.full((all_rows, *head_shape), math.nan, dtype=shapes.dtype, device=self._device)
        keys, values = cache, cache[size:]
        for start, length in zip(table_starts, lengths, strict=False):
            positions = torch.arange(length)
            rows = (tables[start + positions // size] * shapes.block_stride + positions % size).to(
                self._device
            )
            keys[rows], values[rows] = self._normal(length, *head_shape), self._normal(length, *head_shape)
        paging = Paging(
            lengths=torch.tensor(lengths, device=self._device),
            query_starts=torch.tensor([0, *accumulate(counts)], device=self._device),
            table_starts=torch.tensor(table_starts[:-1], device=self._device),
            tables=tables.to(self._device),
            decodes=counts.count(1),
            longest_query=max(counts),
            block_size=size,
            block_stride=shapes.block_stride,
        )
        queries = self._normal(sum(counts), shapes.heads, shapes.head_dim)
        return lambda kernels: [kernels.attention(paging)(queries, keys, values, shapes.head_dim**-0.5)]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._device, self._shapes.dtype)


def distance(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of any vector along the last axis. NaN is infinitely far."""
    worst = 0.0
    for result, truth in zip(results, expected, strict=True):
        errors = (result.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1).clamp(min=1e-20)
        worst = max(worst, errors.nan_to_num(math.inf, math.inf).max().item())
    return worst
