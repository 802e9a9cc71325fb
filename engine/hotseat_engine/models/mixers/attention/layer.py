"""Attention over paged KV, for this rank's heads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.tensors import Shape
from hotseat_kernels.checks.trials import Check, HeadShapes, Trials
from hotseat_kernels.interface.attention import Attend, Rotation

# The short checks reach this length, in a layer without a window.
_SHORT = 150
# A slot that a graph's step leaves unused.
_EMPTY = (0, 0)


@dataclass(frozen=True)
class Pages:
    """One layer's keys and values in all blocks, each [rows, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor
    # The positions in a block, and the rows from the start of one block to the start of the next.
    block_size: int
    block_stride: int
    # Which of a sequence's block tables has the layer's blocks.
    table: int

    @classmethod
    def of(cls, cache: LayerCache, shape: Shape) -> "Pages":
        blocks, positions, row = cache.blocks, cache.plan.positions, math.prod(shape)
        table, offset = cache.plan.locate(cache.place)
        rest = blocks.flatten()[offset // blocks.itemsize :]
        keys = rest[: len(rest) // row * row].view(-1, *shape)
        return cls(keys, keys[positions:], positions, blocks.shape[1] // row, table)

    def rows(self, step: Step) -> Tensor:
        """The row in which each of the step's tokens is stored."""
        inputs = step.inputs.through(self.table)
        return inputs.blocks * self.block_stride + inputs.positions % self.block_size


class AttentionLayer:
    """Attention over this rank's heads. Its weights and its paged KV are views of the arena."""

    def __init__(self, spec: Attention, builder: Builder, cache: LayerCache) -> None:
        model, kv = builder.model, spec.cache(builder.model)
        self._spec, self._heads = spec, model.shard.count(spec.heads)
        self._pages, self._window = Pages.of(cache, kv.shape), kv.window
        # RoPE's frequencies, if it has any, and then those for long sequences, if they differ.
        self._frequencies = [builder.constants[table] for table in spec.constants]
        self._rotation_key = ("rotation", *map(id, self._frequencies), spec.rope and spec.rope.magnitude)
        writer = builder if spec.reads is None else builder.for_layer(spec.reads)
        self._kv_scales = writer.tensors.get(f"layers.{writer.layer}.kv_scales")
        self._norms = builder.head_norms(spec.head_dim, values=spec.v_norm) if spec.qk_norm else None
        self._qkv, self._out = builder.linear("qkv"), builder.linear("out")
        self._gates = builder.linear("head_gates") if spec.gated else None
        self._sees_tiles = spec.whole_tiles and builder.takes_images
        self._sinks = builder.tensor("sinks") if spec.sinks else None
        self._width = 1 + model.draft_tokens

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, pages, kernels = self._spec, self._pages, step.kernels
        rotation = step.once(self._rotation_key, self._rotation)
        rows = (
            step.once(("rows", pages.table, pages.block_stride), pages.rows) if spec.reads is None else None
        )
        geometry = (pages.table, pages.block_stride, self._window, spec.whole_tiles)
        attend = step.once(("attention", *geometry), self._attention)
        qkv = self._qkv(x, kernels)
        queries = kernels.rope_write(
            qkv, rotation, self._norms, pages.keys, pages.values, rows, self._kv_scales
        )
        if spec.query_growth:
            queries.mul_(step.once(spec.query_growth, self._query_gains))
        attended = attend(
            queries, pages.keys, pages.values, spec.scale, spec.cap, self._sinks, self._kv_scales
        )
        attended = attended.flatten(1)
        if self._gates:
            attended.mul_(self._gates(x, kernels).sigmoid_())
        return self._out(attended, kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        shapes = HeadShapes(
            heads=self._heads,
            kv_heads=self._pages.keys.shape[1],
            head_dim=self._spec.head_dim,
            block_size=self._pages.block_size,
            block_stride=self._pages.block_stride,
            pairs=len(self._frequencies[0]) if self._frequencies else 0,
            window=self._window,
            cap=self._spec.cap,
            sinks=self._spec.sinks,
            fp8=self._pages.keys.dtype == torch.float8_e4m3fn,
            scaled=self._kv_scales is not None,
            norms=self._norms.weights.dtype if self._norms else None,
            norm_values=self._spec.v_norm,
            writes=self._spec.reads is None,
            width=self._width,
        )
        yield "rope_write", partial(trials.rope_write, shapes)
        for name, sequences in _checked_steps(self._window, self._width, max_model_len):
            yield name, partial(trials.attention, shapes, sequences)
            if self._sees_tiles and sequences[0][0] > self._width:
                yield f"{name} over images", partial(trials.attention, replace(shapes, spans=True), sequences)

    def _rotation(self, step: Step) -> Rotation | None:
        if (rope := self._spec.rope) is None:
            return None
        frequencies = self._frequencies[0]
        if rope.switch:
            frequencies = self._frequencies[1].where(step.inputs.long[:, None] > 0, frequencies)
        if rope.sections and step.inputs.rope_positions is not None:
            angles, *others = step.inputs.rope_positions.view(3, -1, 1) * frequencies
            for axis, (own, count) in enumerate(zip(others, rope.sections, strict=True), start=1):
                angles[:, axis : 3 * count : 3] = own[:, axis : 3 * count : 3]
        else:
            angles = step.inputs.positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if rope.magnitude == 1 else (cos.mul_(rope.magnitude), sin.mul_(rope.magnitude))

    def _query_gains(self, step: Step) -> Tensor:
        growth = self._spec.query_growth
        assert growth
        return 1 + growth.beta * (step.inputs.positions[:, None, None] // growth.period).float().log1p()

    def _attention(self, step: Step) -> Attend:
        inputs = step.inputs.through(self._pages.table)
        last_seen = inputs.last_seen if self._spec.whole_tiles else None
        paging = inputs.paging(self._pages.block_size, self._pages.block_stride, self._window, last_seen)
        return step.kernels.attention(paging)


def _checked_steps(
    window: int, width: int, longest: int
) -> Iterator[tuple[str, tuple[tuple[int, int], ...]]]:
    """The steps on which attention is checked. Each sequence is given as its queries and its length."""
    # The sequences are longer than the window, unless the reference kernel would need much memory for that.
    past = min(window, 4096) + 20
    yield "decode attention", ((1, 1), _EMPTY, (width, past + 130), (1, 32))
    yield "prefill attention", ((70, past + 70), _EMPTY, (3, 3))
    # These steps take the kernels' loops round more often than their pipelines have stages.
    if longest > _SHORT:
        length = min(900, longest)
        # Most of a long prompt's work is in the loop without masks, over the keys before its queries.
        yield "long prefill attention", ((length // 3, length),)
        # A single decode has the most splits to merge.
        yield "long decode attention", ((width, min(4200, longest)),)
        # A large batch has the longest splits. With empty slots, it is more than their plan reads at once.
        crowd = [(1, min(1100, longest) - 8 * (i % 8)) for i in range(64)]
        yield "crowded decode attention", (*crowd[:32], *[_EMPTY] * 256, *crowd[32:])
