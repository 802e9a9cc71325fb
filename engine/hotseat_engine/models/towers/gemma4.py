"""Gemma 4's tower, and the embedder that its unified kind has in place of one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.towers.spec import Gemma4Embedder, Gemma4Tower
from hotseat_engine.models.towers.tower import (
    Size,
    State,
    Tower,
    attention_among,
    axial_rotation,
    coordinates,
    own_heads,
)
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.attention import Rotation
from hotseat_kernels.interface.kernels import Kernels

# The unified kind's LayerNorms have torch's default, whatever its config says.
_LAYER_NORM_EPS = 1e-5


class _ClippedLinear:
    """A linear layer whose inputs and outputs may have bounds. A row-parallel one is summed within those."""

    def __init__(self, spec: Gemma4Tower, builder: Builder, name: str, *, summed: bool = False) -> None:
        self._linear = builder.linear(name)
        self._bounds = builder.tensor(f"{name}.bounds") if spec.clipped else None
        self._all_reduce = builder.collectives.all_reduce if summed else None

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        bounds = self._bounds
        out = self._linear(x if bounds is None else x.clamp(bounds[0], bounds[1]), kernels)
        if self._all_reduce:
            out = self._all_reduce(out)
        return out if bounds is None else out.clamp_(bounds[2], bounds[3])


class _Block:
    """x += norm(attention(norm(x))), and then x += norm(mlp(norm(x)))."""

    def __init__(self, spec: Gemma4Tower, builder: Builder) -> None:
        linear = partial(_ClippedLinear, spec, builder)
        self._q, self._k, self._v, self._gate, self._up = map(linear, ("q", "k", "v", "gate", "up"))
        self._out, self._down = linear("out", summed=True), linear("down", summed=True)
        self._attention_norm, self._after_attention = (
            builder.norm("attention_norm"),
            builder.norm("after_attention"),
        )
        self._mlp_norm, self._after_mlp = builder.norm("mlp_norm"), builder.norm("after_mlp")
        self._heads = own_heads(spec, builder, scale=1.0)
        self._head_norms = builder.head_norms(spec.blocks.head_dim, values=True)
        self._activation, self._inner = spec.blocks.activation, builder.model.shard.count(spec.blocks.inner)

    def __call__(self, x: Tensor, rotation: Rotation, kernels: Kernels) -> Tensor:
        x = x + self._after_attention(
            self._attention(self._attention_norm(x, kernels), rotation, kernels), kernels
        )
        return x.add_(self._after_mlp(self._mlp(self._mlp_norm(x, kernels), kernels), kernels))

    def checks(self, trials: Trials) -> Iterator[Check]:
        heads, norms = self._heads, self._head_norms.weights.dtype
        yield self._mlp_norm.check(trials)
        yield (
            "packed attention",
            partial(trials.packed_attention, heads, False, 0, heads.head_dim // 2, norms, False, True),
        )
        yield "gate", partial(trials.gate, self._inner, self._activation)

    def _attention(self, x: Tensor, rotation: Rotation, kernels: Kernels) -> Tensor:
        attend = attention_among(x, kernels)
        return self._out(attend(self._qkv(x, kernels), self._heads, rotation, self._head_norms), kernels)

    def _mlp(self, x: Tensor, kernels: Kernels) -> Tensor:
        gate_up = torch.cat((self._gate(x, kernels), self._up(x, kernels)), dim=1)
        return self._down(kernels.gate(gate_up, self._activation), kernels)

    def _qkv(self, x: Tensor, kernels: Kernels) -> Tensor:
        """Gemma pairs the quarters within each half of a head, and the kernels pair its two halves.

        Swapping the middle quarters of both queries and keys reconciles the two, and changes no score.
        """
        quarters = (len(x), -1, 2, 2, self._heads.head_dim // 4)
        q, k = (linear(x, kernels).view(quarters).transpose(2, 3) for linear in (self._q, self._k))
        return torch.cat((q, k, self._v(x, kernels).view(quarters)), dim=1).flatten(1).contiguous()


class Gemma4(Tower):
    spec: Gemma4Tower

    def __init__(self, spec: Gemma4Tower, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._embed, self._positions = builder.linear("patches"), builder.tensor("positions")
        self._blocks = [_Block(spec, builder.for_layer(index)) for index in range(spec.blocks.count)]
        self._standard = (
            (builder.tensor("std_bias"), builder.tensor("std_scale")) if spec.standardized else None
        )
        self._projector = builder.linear("projector")

    def checks(self, trials: Trials) -> Iterator[Check]:
        return self._blocks[0].checks(trials)

    def _normalized(self, channel: Tensor, mean: float, std: float) -> Tensor:
        return super()._normalized(channel, mean, std).sub_(0.5).mul_(2)

    def _embedded(self, patches: Tensor, size: Size, kernels: Kernels) -> Tensor:
        rows, columns = coordinates(size, patches.device)
        positions = self._positions[0, columns] + self._positions[1, rows]
        return self._embed(patches.flatten(1), kernels).add_(positions)

    def _layer(self, index: int, state: State, size: Size, kernels: Kernels) -> State:
        rows, columns = coordinates(size, state[0].device)
        rotation = axial_rotation(columns, rows, self.spec.blocks.head_dim, self.spec.rope_theta)
        return [self._blocks[index](state[0], rotation, kernels)]

    def _projected(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        # These numbers may be too large for float16, until they are standardized or normed.
        pooled = tokens.mean(1, dtype=torch.float32).mul_(self.spec.hidden_size**0.5)
        if self._standard:
            pooled.sub_(self._standard[0]).mul_(self._standard[1])
        return self._projector(_unscaled_norm(pooled, self.spec.norm_eps).to(self._dtype), kernels)


class Gemma4Unified(Tower):
    def __init__(self, spec: Gemma4Embedder, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._pixel_norm, self._patch_norm, self._norm = (
            replace(builder.layer_norm(name), eps=_LAYER_NORM_EPS)
            for name in ("pixel_norm", "patch_norm", "norm")
        )
        self._embed, self._positions = builder.linear("patches"), builder.tensor("positions")
        self._projector = builder.linear("projector")

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield from self._pixel_norm.checks(trials)
        yield from self._norm.checks(trials)

    def _embedded(self, patches: Tensor, size: Size, kernels: Kernels) -> Tensor:
        rows, columns = coordinates(size, patches.device)
        x = self._patch_norm(self._embed(self._pixel_norm(patches.flatten(1), kernels), kernels), kernels)
        return self._norm(x.add_(self._positions[columns, 0] + self._positions[rows, 1]), kernels)

    def _layer(self, index: int, state: State, size: Size, kernels: Kernels) -> State:
        raise IndexError("this kind of tower has no layers")

    def _projected(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        normed = _unscaled_norm(tokens.flatten(1).float(), self.spec.norm_eps)
        return self._projector(normed.to(self._dtype), kernels)


def _unscaled_norm(x: Tensor, eps: float) -> Tensor:
    return rms_norm(x, x.shape[1:], eps=eps)
