"""Random inputs for each kernel at a model's shapes, and the measure of how far two results are apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile

import torch
from torch import Tensor

from hotseat_kernels.checks.experts import EXPERT_STEPS, experts_trial, route_trial
from hotseat_kernels.checks.lora import lora_trial
from hotseat_kernels.checks.recurrent import RecurrentTrials
from hotseat_kernels.interface.attention import HeadNorms, PackedHeads, Packing, Paging
from hotseat_kernels.interface.feed_forward import Activation, ExpertBiases, Nonlinearity, Routing
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import Matrix, Quantized

# These allow for a few roundings. A wrong index or mask gives errors near 1.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_TOKENS = 5
_PRODUCT_TOKENS = (3, 21, 50, 70)
_FULL_BLOCKS = 11
# The longest takes attention's loop round more often than its pipeline has stages. float32 has small tiles.
_PACKED_LENGTHS, _FLOAT32_LENGTHS = (1, 270, 3, 64), (1, 53, 3, 16)

# Runs one operation of a set of kernels, on the same inputs each time, and returns all that it wrote.
Trial = Callable[[Kernels], Sequence[Tensor]]
# A name for errors, and a method of `Trials` with its positional arguments. Equal checks run only once.
Check = tuple[str, partial[Trial]]


@dataclass(frozen=True)
class HeadShapes:
    """The shapes of an attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    block_stride: int
    # How many pairs of a head's numbers are rotated.
    pairs: int = 0
    window: int = 0
    cap: float = 0.0
    # The type of the head norms' weights, if there are any.
    norms: torch.dtype | None = None
    norm_values: bool = False
    writes: bool = True
    sinks: bool = False
    # Whether the cache is in fp8, and whether it has scales then.
    fp8: bool = False
    scaled: bool = False
    # Whether a prefill has spans whose tokens all see each other, as images have in Gemma.
    spans: bool = False
    # The most tokens of a decode.
    width: int = 1


class Trials:
    """Makes a `Trial` for each operation. It owns a seeded generator, so a start-up check is repeatable."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._random = torch.Generator().manual_seed(0)
        self.recurrent = RecurrentTrials(self._normal)

    def add_norm(self, hidden: int, weight_type: torch.dtype) -> Trial:
        residual, update = self._normal(_TOKENS, hidden), self._normal(_TOKENS, hidden)
        weight = self._normal(hidden).to(weight_type)
        return lambda kernels: kernels.add_norm(residual, update, 0.3, weight, 1e-2)

    def norm(self, hidden: int, weight_type: torch.dtype) -> Trial:
        x, weight = self._normal(_TOKENS, hidden), self._normal(hidden).to(weight_type)
        return lambda kernels: [kernels.norm(x, weight, 1e-2)]

    def add_layer_norm(self, hidden: int, weight_type: torch.dtype, biased: bool) -> Trial:
        residual, update = self._normal(_TOKENS, hidden) + 1, self._normal(_TOKENS, hidden)
        weight, bias = self._normal(hidden).to(weight_type), self._normal(hidden).to(weight_type)
        return lambda kernels: kernels.add_layer_norm(
            residual, update, weight, bias if biased else None, 1e-2
        )

    def layer_norm(self, hidden: int, weight_type: torch.dtype, biased: bool) -> Trial:
        x = self._normal(_TOKENS, hidden) + 1
        weight, bias = self._normal(hidden).to(weight_type), self._normal(hidden).to(weight_type)
        return lambda kernels: [kernels.layer_norm(x, weight, bias if biased else None, 1e-2)]

    def activate(self, inner: int, function: Nonlinearity) -> Trial:
        x = self._normal(_TOKENS, inner) * 2
        return lambda kernels: [kernels.activate(x.clone(), function)]

    def gate(self, inner: int, activation: Activation) -> Trial:
        # The numbers are large enough for some to be clamped.
        gate_up = self._normal(_TOKENS, 2 * inner) * 4
        return lambda kernels: [kernels.gate(gate_up, activation)]

    def rope_write(self, shapes: HeadShapes) -> Trial:
        qkv = self._normal(_TOKENS, (shapes.heads + 2 * shapes.kv_heads * shapes.writes) * shapes.head_dim)
        angles = self._normal(_TOKENS, shapes.pairs).float() * math.tau
        rotation = (angles.cos(), angles.sin()) if shapes.pairs else None
        weights = self._normal(1 + shapes.writes, shapes.head_dim)
        norms = HeadNorms(weights.to(shapes.norms), 0.5, shapes.norm_values) if shapes.norms else None
        rows = self._shuffled(2 * _TOKENS)[:_TOKENS].to(self._device) if shapes.writes else None
        before = self._normal(2 * _TOKENS, shapes.kv_heads, shapes.head_dim).to(self._kv_type(shapes))
        # The scales are small enough for some numbers to saturate.
        scales = self._normal(2, shapes.kv_heads).float().sigmoid() / 100 if shapes.scaled else None

        def trial(kernels: Kernels) -> list[Tensor]:
            keys, values = before.clone(), before.clone()
            return [kernels.rope_write(qkv, rotation, norms, keys, values, rows, scales), keys, values]

        return trial

    def attention(self, shapes: HeadShapes, sequences: Sequence[tuple[int, int]]) -> Trial:
        """`sequences` has each one's number of queries and length, decodes first. Unwritten rows are NaN."""
        widest = 1 if shapes.spans else shapes.width
        size = shapes.block_size
        counts, lengths = zip(*sequences, strict=True)
        table_starts = list(accumulate((-(-length // size) for length in lengths), initial=0))
        # Long sequences reuse the same full blocks, so that a long window needs no large cache.
        full = [[(i + n) % _FULL_BLOCKS for n in range(length // size)] for i, length in enumerate(lengths)]
        # Sequences whose last blocks are equally full share that block too, which keeps a large batch small.
        rests = sorted({length % size for length in lengths})
        places = 1 + self._shuffled(_FULL_BLOCKS + len(rests))
        tails = [[_FULL_BLOCKS + rests.index(length % size)] * bool(length % size) for length in lengths]
        tables = places[[block for own, tail in zip(full, tails, strict=True) for block in own + tail]]
        # The engine frees the blocks before a window, so here they are block 0, which holds NaN.
        for first, (count, length) in zip(table_starts, sequences if shapes.window else (), strict=False):
            tables[first : first + max(length - count + 1 - shapes.window, 0) // size] = 0
        head_shape = (shapes.kv_heads, shapes.head_dim)
        all_rows = len(places) * shapes.block_stride + 2 * size
        cache = torch.full(
            (all_rows, *head_shape), math.nan, dtype=self._kv_type(shapes), device=self._device
        )
        keys, values = cache, cache[size:]
        written = [size] * _FULL_BLOCKS + rests
        for block, count in zip(places.tolist(), written, strict=True):
            for half in (keys, values):
                half.narrow(0, block * shapes.block_stride, count).copy_(self._normal(count, *head_shape))
        paging = Paging(
            lengths=self._integers(lengths),
            query_starts=self._integers([0, *accumulate(counts)]),
            table_starts=self._integers(table_starts[:-1]),
            tables=tables.to(self._device),
            decodes=len(list(takewhile(lambda count: count <= widest, counts))),
            longest_query=max(counts),
            width=shapes.width,
            block_size=size,
            block_stride=shapes.block_stride,
            window=shapes.window,
            last_seen=self._integers(_last_seen(sequences)) if shapes.spans else None,
        )
        queries, scale = self._normal(sum(counts), shapes.heads, shapes.head_dim), shapes.head_dim**-0.5
        # The sinks are high enough to take a good share from a few hundred keys.
        sinks = self._normal(shapes.heads).float() + 4 if shapes.sinks else None
        scales = self._normal(2, shapes.kv_heads).float().sigmoid() if shapes.scaled else None
        return lambda kernels: [
            kernels.attention(paging)(queries, keys, values, scale, shapes.cap, sinks, scales)
        ]

    def packed_attention(
        self,
        heads: PackedHeads,
        causal: bool = False,
        window: int = 0,
        pairs: int = 0,
        norms: torch.dtype | None = None,
        sinks: bool = False,
        norm_values: bool = False,
        reach: int = 0,
        lengths: Sequence[int] = (),
    ) -> Trial:
        """With a `reach` there are biases by distance. The arguments before it are as in `HeadShapes`."""
        lengths = lengths or (_FLOAT32_LENGTHS if self._dtype == torch.float32 else _PACKED_LENGTHS)
        packing = Packing(self._integers([0, *accumulate(lengths)]), max(lengths), causal, window)
        qkv = self._normal(sum(lengths), (heads.heads + 2 * heads.kv_heads) * heads.head_dim)
        angles = self._normal(len(qkv), pairs).float() * math.tau
        rotation = (angles.cos(), angles.sin()) if pairs else None
        # Whatever the layer's scale, the scores are of a size at which rounding the heads changes little.
        heads = replace(heads, scale=heads.head_dim**-0.5)
        head_norms = HeadNorms(self._normal(2, heads.head_dim).to(norms), 0.5, norm_values) if norms else None
        logits = self._normal(heads.heads).float() + 4 if sinks else None
        biases = self._normal(heads.heads, 2 * reach + 1).float() if reach else None
        return lambda kernels: [
            kernels.packed_attention(packing)(qkv, heads, rotation, head_norms, logits, biases)
        ]

    def quantized_linear(
        self, weight: Quantized, bias: Tensor | None = None, counts: Sequence[int] = _PRODUCT_TOKENS
    ) -> Trial:
        """Takes a model's own weights. By default it has a count of tokens for each size of tile."""
        inputs = [self._normal(tokens, weight.shape[1]) for tokens in counts]
        return lambda kernels: [kernels.quantized_linear(x, weight, bias) for x in inputs]

    def route(self, count: int, routing: Routing) -> Trial:
        return route_trial(self._normal, count, routing)

    def experts(
        self,
        gate_up: Matrix,
        down: Matrix,
        top_k: int,
        activation: Activation,
        biases: ExpertBiases | None = None,
        steps: Sequence[tuple[int, int]] = EXPERT_STEPS,
    ) -> Trial:
        """Takes a model's own weights, which are too large to make again."""
        return experts_trial(self._normal, gate_up, down, top_k, activation, biases, steps)

    def lora(self, inputs: int, outputs: int, widths: tuple[int, ...], one_hot: bool) -> Trial:
        return lora_trial(self._normal, inputs, outputs, widths, one_hot=one_hot)

    def _kv_type(self, shapes: HeadShapes) -> torch.dtype:
        return torch.float8_e4m3fn if shapes.fp8 else self._dtype

    def _integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._random)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._device, self._dtype)


def _last_seen(sequences: Sequence[tuple[int, int]]) -> list[int]:
    """Of each 50 positions, the last 45 are a span. Some cross tiles, and some began before the step."""
    return [
        position if position % 50 < 5 else min(position // 50 * 50 + 50, length) - 1
        for count, length in sequences
        for position in range(length - count, length)
    ]


def distance(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of any vector along the last axis. NaN is infinitely far."""
    worst = 0.0
    for result, truth in zip(results, expected, strict=True):
        gaps = result.float() - truth.float()
        if truth.dtype == torch.float8_e4m3fn:
            # The last bit of a float32 may decide between two neighbours in fp8, which are far apart.
            gaps *= (result.view(torch.uint8).int() - truth.view(torch.uint8)).abs() > 1
        errors = gaps.norm(dim=-1) / truth.float().norm(dim=-1).clamp(min=1e-20)
        worst = max(worst, errors.nan_to_num(math.inf, math.inf).max().item())
    return worst
