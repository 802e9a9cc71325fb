"""The towers that are plain vision transformers: SigLIP in Idefics3 and Gemma 3, and Qwen's."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import interpolate

from hotseat_engine.models.activations import Nonlinearity
from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.towers.spec import QwenTower, Vit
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


class _Mlp:
    """Two linear layers around an activation, summed over the ranks."""

    def __init__(self, builder: Builder, prefix: str, activation: Nonlinearity) -> None:
        self._up, self._down = builder.linear(f"{prefix}up"), builder.linear(f"{prefix}down")
        self._activation, self._inner = activation, len(builder.tensor(f"{prefix}up.bias"))
        self._all_reduce = builder.collectives.all_reduce

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self._all_reduce(self._down(kernels.activate(self._up(x, kernels), self._activation), kernels))

    def check(self, trials: Trials) -> Check:
        return "activate", partial(trials.activate, self._inner, self._activation)


class _Block:
    """x += attention(norm(x)), and then x += mlp(norm(x))."""

    def __init__(self, spec: Vit, builder: Builder) -> None:
        self._heads = own_heads(spec, builder, spec.blocks.head_dim**-0.5)
        self._attention_norm, self._mlp_norm = (
            builder.layer_norm("attention_norm"),
            builder.layer_norm("mlp_norm"),
        )
        self._qkv, self._out = builder.linear("qkv"), builder.linear("out")
        self._mlp = _Mlp(builder, "", spec.blocks.activation)
        self._all_reduce = builder.collectives.all_reduce

    def __call__(self, x: Tensor, rotation: Rotation | None, kernels: Kernels) -> Tensor:
        attend = attention_among(x, kernels)
        attended = attend(self._qkv(self._attention_norm(x, kernels), kernels), self._heads, rotation)
        x, normed = self._mlp_norm.of_sum(x, self._all_reduce(self._out(attended, kernels)), kernels)
        return x.add_(self._mlp(normed, kernels))

    def checks(self, trials: Trials, pairs: int) -> Iterator[Check]:
        yield from self._mlp_norm.checks(trials)
        yield "packed attention", partial(trials.packed_attention, self._heads, False, 0, pairs, None, False)
        yield self._mlp.check(trials)


class _Transformer(Tower):
    def __init__(self, spec: Vit, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._convolution, self._bias = builder.tensor("patches"), builder.tensor("patches.bias")
        self._positions = builder.tensor("positions").view(spec.side, spec.side, -1)
        self._blocks = [_Block(spec, builder.for_layer(index)) for index in range(spec.blocks.count)]

    def _convolved(self, patches: Tensor, kernels: Kernels) -> Tensor:
        """The convolution's stride is its size, so it is one product. A still image fills all frames."""
        kernel = self._convolution.shape[1:]
        planes = patches.permute(0, 3, 1, 2)
        frames = planes.unsqueeze(2).expand(-1, *kernel) if len(kernel) == 4 else planes
        return kernels.linear(frames.flatten(1).contiguous(), self._convolution.flatten(1), self._bias)


class _Siglip(_Transformer):
    def __init__(self, spec: Vit, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._norm = builder.layer_norm("norm")

    def checks(self, trials: Trials) -> Iterator[Check]:
        return self._blocks[0].checks(trials, pairs=0)

    def _embedded(self, patches: Tensor, size: Size, kernels: Kernels) -> Tensor:
        (rows, columns), side = coordinates(size, patches.device), len(self._positions)
        positions = self._positions[rows * side // size[0], columns * side // size[1]]
        return self._convolved(patches, kernels).add_(positions)

    def _layer(self, index: int, state: State, size: Size, kernels: Kernels) -> State:
        return [self._blocks[index](state[0], None, kernels)]


class Idefics3(_Siglip):
    def __init__(self, spec: Vit, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._projector = builder.linear("projector")

    def _projected(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        return self._projector(self._norm(tokens, kernels).flatten(1), kernels)


class Gemma3(_Siglip):
    def __init__(self, spec: Vit, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._projector_norm, self._projector = builder.norm("projector_norm"), builder.tensor("projector")

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield from super().checks(trials)
        yield self._projector_norm.check(trials)

    def _projected(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        pooled = self._norm(tokens, kernels).mean(1)
        return kernels.linear(self._projector_norm(pooled, kernels), self._projector)


class _Merger:
    """Qwen's projector: a norm of each patch or of a token's patches together, and an MLP over the latter."""

    def __init__(self, builder: Builder, name: str) -> None:
        self._norm = builder.layer_norm(f"{name}.norm")
        self._mlp = _Mlp(builder, f"{name}.", "exact_gelu")

    def __call__(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        normed = self._norm(tokens.view(-1, len(self._norm.weight)), kernels)
        return self._mlp(normed.view(len(tokens), -1), kernels)

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield from self._norm.checks(trials)
        yield self._mlp.check(trials)


class Qwen(_Transformer):
    spec: QwenTower

    def __init__(self, spec: QwenTower, builder: Builder) -> None:
        super().__init__(spec, builder)
        self._merger = _Merger(builder, "merger")
        self._deepstack = {
            layer: _Merger(builder, f"deepstack.{i}") for i, layer in enumerate(spec.deepstack)
        }

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield from self._blocks[0].checks(trials, pairs=self.spec.blocks.head_dim // 2)
        for merger in (self._merger, *self._deepstack.values()):
            yield from merger.checks(trials)

    def _embedded(self, patches: Tensor, size: Size, kernels: Kernels) -> Tensor:
        planes = self._positions.permute(2, 0, 1)[None].float()
        positions = interpolate(planes, size, mode="bilinear", align_corners=True)[0].flatten(1).T
        return self._convolved(patches, kernels).add_(positions.to(self._dtype))

    def _layer(self, index: int, state: State, size: Size, kernels: Kernels) -> State:
        spec, (x, *deepstack) = self.spec, state
        rotation = axial_rotation(*coordinates(size, x.device), spec.blocks.head_dim, spec.rope_theta)
        x = self._blocks[index](x, rotation, kernels)
        if merger := self._deepstack.get(index):
            deepstack.append(merger(self._by_token(x, size), kernels))
        return [x, *deepstack]

    def _projected(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        return self._merger(tokens, kernels)
