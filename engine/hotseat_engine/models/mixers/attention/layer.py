"""Attention over paged KV, for this rank's heads."""

from dataclasses import dataclass

from torch import Tensor

from hotseat_engine.models.block_plan import BlockPlan
from hotseat_engine.models.layers.linear import Linear, Tensors
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.spec import Attention
from hotseat_kernels.interface import Attend, HeadNorms, Rotation


@dataclass(frozen=True)
class Pages:
    """One layer's keys and values in all blocks, each [rows, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor
    block_size: int
    block_stride: int

    @classmethod
    def of(cls, cache: Tensor, plan: BlockPlan, first_byte: int, kv_heads: int, head_dim: int) -> "Pages":
        rest, row = cache.flatten()[first_byte // cache.itemsize :], kv_heads * head_dim
        keys = rest[: len(rest) // row * row].view(-1, kv_heads, head_dim)
        return cls(keys, keys[plan.positions :], plan.positions, cache.shape[1] // row)

    def rows(self, step: Step) -> Tensor:
        return step.inputs.blocks * self.block_stride + step.inputs.positions % self.block_size


class AttentionLayer:
    def __init__(
        self, spec: Attention, tensors: Tensors, pages: Pages, frequencies: Tensor | None, eps: float
    ) -> None:
        self.spec, self.pages, self.frequencies = spec, pages, frequencies
        self.norms = HeadNorms(tensors["head_norms"], eps, spec.v_norm) if spec.qk_norm else None
        self._qkv, self._out = Linear(tensors, "qkv"), Linear(tensors, "out")
        self._gates = Linear(tensors, "head_gates") if spec.gated else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """This rank's term of the update."""
        spec, pages, kernels = self.spec, self.pages, step.kernels
        rotation = step.once(("rotation", id(self.frequencies)), self._rotation)
        rows = step.once(("rows", pages.block_stride), pages.rows) if spec.reads is None else None
        attend = step.once(("attention", pages.block_stride, spec.window), self._attention)
        qkv = self._qkv(x, kernels)
        queries = kernels.rope_write(qkv, rotation, self.norms, pages.keys, pages.values, rows)
        attended = attend(queries, pages.keys, pages.values, spec.scale, spec.cap).flatten(1)
        if self._gates:
            attended.mul_(self._gates(x, kernels).sigmoid_())
        return self._out(attended, kernels)

    def _rotation(self, step: Step) -> Rotation | None:
        if self.frequencies is None:
            return None
        angles = step.inputs.positions[:, None] * self.frequencies
        return angles.cos(), angles.sin()

    def _attention(self, step: Step) -> Attend:
        paging = step.inputs.paging(self.pages.block_size, self.pages.block_stride, self.spec.window)
        return step.kernels.attention(paging)
