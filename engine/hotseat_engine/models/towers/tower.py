"""What the torch halves of all towers share: the way from pixels to patches, and from patches to tokens."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.towers.spec import TowerSpec
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.attention import AttendPacked, PackedHeads, Packing, Rotation
from hotseat_kernels.interface.kernels import Kernels

# A tile on its way through a tower: its patches' hidden states, and then any features that are complete.
State = list[Tensor]
# A tile's height and width in pixels, or in patches.
Size = tuple[int, int]


class Tower(ABC):
    """One rank of a vision tower and its projector. Its weights are views of the arena.

    A tile passes `begin`, each `layer` up to `depth`, and `finish`. The tower keeps nothing in between, so a
    large tile can be spread over steps, and wait in host memory through a pause. Every rank must make the
    same calls, and each gets all of the features.
    """

    def __init__(self, spec: TowerSpec, builder: Builder) -> None:
        self.spec, self.depth = spec, spec.blocks.count
        self._dtype: torch.dtype = getattr(torch, builder.model.dtype)

    def begin(self, pixels: Tensor, mean: Sequence[float], std: Sequence[float], kernels: Kernels) -> State:
        """`pixels` is uint8 [height, width, 3]. `mean` and `std` are each channel's, between 0 and 1."""
        size, (down, across) = self.spec.patch, self._in_patches((pixels.shape[0], pixels.shape[1]))
        cut = pixels[: down * size, : across * size].reshape(down, size, across, size, -1).transpose(1, 2)
        channels = [
            self._normalized(*each).to(self._dtype) for each in zip(cut.unbind(-1), mean, std, strict=True)
        ]
        return [
            self._embedded(torch.stack(channels, dim=-1).contiguous().flatten(0, 1), (down, across), kernels)
        ]

    def layer(self, index: int, state: State, size: Size, kernels: Kernels) -> State:
        """Leaves `state` as it was, so a step that fails can be run again."""
        return self._layer(index, state, self._in_patches(size), kernels)

    def finish(self, state: State, size: Size, kernels: Kernels) -> Tensor:
        """Returns the tile's features, [tokens, width], with the tokens row by row."""
        x, *deepstack = state
        embeddings = self._projected(self._by_token(x, self._in_patches(size)), kernels)
        return torch.cat((embeddings, *deepstack), dim=1) if deepstack else embeddings

    @abstractmethod
    def checks(self, trials: Trials) -> Iterator[Check]:
        """A check for each way in which the tower launches a kernel, apart from its linear layers."""

    @abstractmethod
    def _embedded(self, patches: Tensor, size: Size, kernels: Kernels) -> Tensor:
        """Maps [patches, height, width, 3] to [patches, hidden]."""

    @abstractmethod
    def _layer(self, index: int, state: State, size: Size, kernels: Kernels) -> State:
        """`size` is in patches."""

    @abstractmethod
    def _projected(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        """Maps [tokens, their patches, hidden] to the decoder's embeddings."""

    def _normalized(self, channel: Tensor, mean: float, std: float) -> Tensor:
        return channel.float().div_(255).sub_(mean).div_(std)

    def _in_patches(self, size: Size) -> Size:
        rows, columns = self.spec.grid(*size)
        return rows * self.spec.merge, columns * self.spec.merge

    def _by_token(self, x: Tensor, size: Size) -> Tensor:
        """Regroups [patches, hidden] as [tokens, their patches, hidden]."""
        merge, hidden = self.spec.merge, x.shape[1]
        return (
            x.view(-1, merge, size[1] // merge, merge, hidden).transpose(1, 2).reshape(-1, merge**2, hidden)
        )


def build_tower(spec: TowerSpec, builder: Builder) -> Tower:
    tower: Tower = pkgutil.resolve_name(spec.implementation)(spec, builder)
    return tower


def own_heads(spec: TowerSpec, builder: Builder, scale: float) -> PackedHeads:
    shard, blocks = builder.model.shard, spec.blocks
    return PackedHeads(shard.count(blocks.heads), shard.count(blocks.kv_heads), blocks.head_dim, scale)


def attention_among(patches: Tensor, kernels: Kernels) -> AttendPacked:
    """Attention in which each row of `patches` sees all of them."""
    count = len(patches)
    return kernels.packed_attention(Packing(torch.arange(2, device=patches.device) * count, count))


def coordinates(size: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column of each patch."""
    down, across = size
    patches = torch.arange(down * across, device=device)
    return patches // across, patches % across


def axial_rotation(first: Tensor, second: Tensor, head_dim: int, theta: float) -> Rotation:
    """RoPE in which half of a head's pairs turn with one coordinate, and the rest with the other."""
    pairs = head_dim // 4
    frequencies = theta ** (torch.arange(pairs, device=first.device) / -pairs)
    angles = torch.cat((first[:, None] * frequencies, second[:, None] * frequencies), dim=1)
    return angles.cos(), angles.sin()
