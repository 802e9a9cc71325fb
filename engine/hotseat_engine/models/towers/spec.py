"""The kinds of vision tower: their sizes, their tensors and their activations."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace as changed
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from hotseat_engine.models.activations import Nonlinearity
from hotseat_engine.models.formats import Format
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import ITEM_SIZE, MatrixSlice, Part, Shard, Weight

CHANNELS = 3


class Blocks(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes of a tower's transformer layers."""

    count: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    activation: Nonlinearity


class TowerSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """What all towers have. Each kind includes its projector into the decoder's embeddings."""

    # The tower's torch half, as "module:class".
    implementation: ClassVar[str]
    # How many activations of its inner size an MLP holds at once, at most.
    inner_copies: ClassVar[int] = 3

    # The placeholder token, whose embeddings the tower's features replace.
    token: int
    # A patch is this many pixels wide and high, and a token this many patches.
    patch: int
    merge: int
    # The most tokens of one tile, which bounds the activations.
    max_tokens: int
    hidden_size: int
    # The decoder's hidden size.
    output_size: int
    norm_eps: float
    blocks: Blocks
    # The checkpoint's prefix for the tower, and what comes before that and the projector's names.
    prefix: str
    root: str = "model."
    # A quantized checkpoint may leave its tower plain, so the tower has a format of its own.
    format: Format = Dense()
    # The most patches on a side, for a tower whose tables of positions do not stretch. Otherwise 0.
    longest: int = 0
    # If set, the decoder's token ids show this in place of the placeholder.
    blank_token: int | None = None

    @property
    def width(self) -> int:
        """The numbers that the tower gives for each token: an embedding, and then any deepstack features."""
        return self.output_size

    @property
    def max_pixels(self) -> int:
        return self.max_tokens * (self.patch * self.merge) ** 2

    @property
    def smallest(self) -> tuple[int, int]:
        """The height and width of a tile of one token."""
        return self.patch * self.merge, self.patch * self.merge

    @property
    def largest(self) -> tuple[int, int]:
        """The height and width of a tile that is about square, and has about the most tokens."""
        rows, unit = math.isqrt(self.max_tokens), self.patch * self.merge
        return rows * unit, min(self.max_tokens // rows, rows + 1) * unit

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens for a tile. Pixels beyond the last whole patch are dropped."""
        down, across = height // self.patch, width // self.patch
        rows, columns = down // self.merge, across // self.merge
        if down % self.merge or across % self.merge or not 0 < rows * columns <= self.max_tokens:
            raise ValueError(
                f"the vision tower takes 1 to {self.max_tokens} whole squares of {self.patch * self.merge} "
                f"pixels, and not {width}x{height} pixels"
            )
        if self.longest and max(down, across) > self.longest:
            raise ValueError(f"the vision tower takes at most {self.longest * self.patch} pixels on a side")
        return rows, columns

    def within(self, model: CommonSpec) -> CommonSpec:
        """The model's settings as the tower's layers see them.

        The ranks divide the tower's heads and inner columns. If they cannot, each holds the whole tower, so a
        tower never rules out a number of ranks.
        """
        blocks = self.blocks
        whole = any(count % model.shard.ranks for count in (blocks.heads, blocks.kv_heads, blocks.inner))
        return replace(
            model,
            hidden_size=self.hidden_size,
            norm_eps=self.norm_eps,
            format=self.format,
            offset_norms=False,
            shard=Shard() if whole else model.shard,
        )

    def weights(self, model: CommonSpec) -> Iterator[Weight]:
        """This rank's tensors."""
        return self._weights(Scope(self.within(model), "", self.root + self.prefix))

    def activations(self, model: CommonSpec) -> int:
        """An upper bound on the bytes that the largest tile takes, on the reference kernels too."""
        shard, blocks, item = self.within(model).shard, self.blocks, ITEM_SIZE[model.dtype]
        # The reference kernels take norms and rotations in float32.
        heads = shard.count(blocks.heads) * blocks.head_dim
        layer = 24 * self.hidden_size + max(32 * heads, self.inner_copies * item * shard.count(blocks.inner))
        patches = max(self.max_tokens * self.merge**2 * layer, 16 * CHANNELS * self.max_pixels)
        return patches + 2 * self.max_tokens * self.width * item

    @abstractmethod
    def _weights(self, scope: Scope) -> Iterator[Weight]:
        """The tensors of this kind of tower, and of its projector."""

    def _layers(self, scope: Scope, module: str) -> Iterator[Scope]:
        for index in range(self.blocks.count):
            yield Scope(scope.model, f"layers.{index}.", f"{scope.source_prefix}{module}.{index}.")

    def _outside(self, scope: Scope) -> Scope:
        """The scope of the projector, which lies beside the tower in a checkpoint."""
        return changed(scope, source_prefix=self.root)


class VitNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules for a vision transformer. All but the first three lie within a layer."""

    patches: str
    positions: str
    layers: str
    attention_norm: str
    # One module that holds the queries' rows, then the keys' and the values', or a module for each.
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str
    up: str
    down: str


class Vit(TowerSpec, frozen=True, kw_only=True):
    """A vision transformer, with a learned square of positions, LayerNorm before each branch, and biases."""

    names: VitNames
    # The square of learned positions has this many on each side.
    side: int

    def _transformer(self, scope: Scope, *kernel: int) -> Iterator[Weight]:
        """`kernel` is the shape of the convolution that embeds a patch."""
        names, hidden, inner = self.names, self.hidden_size, self.blocks.inner
        shard, heads = scope.model.shard, (self.blocks.heads, self.blocks.head_dim)
        yield scope.tensor("patches", f"{names.patches}.weight", hidden, CHANNELS, *kernel)
        yield scope.tensor("patches.bias", f"{names.patches}.bias", hidden)
        yield scope.tensor("positions", f"{names.positions}.weight", self.side**2, hidden)
        own, fused = shard.span(self.blocks.heads), len(names.qkv) == 1
        for layer in self._layers(scope, names.layers):
            qkv = (
                [layer.rows(names.qkv[0], (3, *heads), slice(i, i + 1), own) for i in range(3)]
                if fused
                else [layer.rows(module, heads, own) for module in names.qkv]
            )
            yield from _layer_norm(layer, "attention_norm", names.attention_norm, hidden)
            yield from layer.column_parallel("qkv", qkv, bias=True)
            yield from layer.row_parallel("out", names.out, hidden, bias=True)
            yield from _layer_norm(layer, "mlp_norm", names.mlp_norm, hidden)
            up = layer.rows(names.up, (inner,), shard.span(inner))
            yield from layer.column_parallel("up", [up], bias=True)
            yield from layer.row_parallel("down", names.down, inner, bias=True)


class Siglip(Vit, frozen=True, kw_only=True):
    """SigLIP's transformer, which ends in a norm. The kinds below give it a projector."""

    def _weights(self, scope: Scope) -> Iterator[Weight]:
        yield from self._transformer(scope, self.patch, self.patch)
        yield from _layer_norm(scope, "norm", "post_layernorm", self.hidden_size)


class Idefics3Tower(Siglip, frozen=True, kw_only=True):
    """It projects a token's patches side by side, which is known as a pixel shuffle."""

    implementation: ClassVar[str] = "hotseat_engine.models.towers.vit:Idefics3"

    def _weights(self, scope: Scope) -> Iterator[Weight]:
        yield from super()._weights(scope)
        module, inputs = "connector.modality_projection.proj", self.hidden_size * self.merge**2
        yield from self._outside(scope).replicated("projector", module, self.output_size, inputs)


class Gemma3Tower(Siglip, frozen=True, kw_only=True):
    """It norms and projects the mean of a token's patches."""

    implementation: ClassVar[str] = "hotseat_engine.models.towers.vit:Gemma3"

    def _weights(self, scope: Scope) -> Iterator[Weight]:
        yield from super()._weights(scope)
        module, hidden = f"{self.root}multi_modal_projector", self.hidden_size
        norm = Part(f"{module}.mm_soft_emb_norm.weight", (hidden,))
        yield Weight("projector_norm", (hidden,), "float32", [norm], plus=1.0)
        # This is no linear module, so quantizers leave it alone.
        matrix = Part(f"{module}.mm_input_projection_weight", (hidden, self.output_size), order=(1, 0))
        yield Weight("projector", (self.output_size, hidden), scope.model.dtype, [matrix])


class QwenTower(Vit, frozen=True, kw_only=True):
    """The tower of Qwen3-VL and Qwen3.5. It takes a tile of any shape, with RoPE along both axes."""

    implementation: ClassVar[str] = "hotseat_engine.models.towers.vit:Qwen"

    # A patch spans this many frames, which for a still image are all the same.
    frames: int
    rope_theta: float
    # The outputs of these layers are merged too, and added to those of the decoder's first layers.
    deepstack: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return self.output_size * (1 + len(self.deepstack))

    def _weights(self, scope: Scope) -> Iterator[Weight]:
        yield from self._transformer(scope, self.frames, self.patch, self.patch)
        merged = self.hidden_size * self.merge**2
        yield from self._merger(scope, "merger", "merger", self.hidden_size)
        for index in range(len(self.deepstack)):
            yield from self._merger(scope, f"deepstack.{index}", f"deepstack_merger_list.{index}", merged)

    def _merger(self, scope: Scope, name: str, module: str, normed: int) -> Iterator[Weight]:
        merged = self.hidden_size * self.merge**2
        yield from _layer_norm(scope, f"{name}.norm", f"{module}.norm", normed)
        own = scope.model.shard.span(merged)
        up = MatrixSlice(f"{scope.source_prefix}{module}.linear_fc1.weight", (merged,), merged, (own,))
        reads = changed(scope, model=replace(scope.model, hidden_size=merged))
        yield from reads.column_parallel(f"{name}.up", [up], bias=True)
        writes = changed(scope, model=replace(scope.model, hidden_size=self.output_size))
        yield from writes.row_parallel(f"{name}.down", f"{module}.linear_fc2", merged, bias=True)


class Gemma4Tower(TowerSpec, frozen=True, kw_only=True):
    """Layers like those of Gemma's decoder, with RoPE along both axes and a table of positions for each."""

    implementation: ClassVar[str] = "hotseat_engine.models.towers.gemma4:Gemma4"
    inner_copies: ClassVar[int] = 6

    rope_theta: float
    # If set, the checkpoint has bounds for each linear layer's inputs and outputs.
    clipped: bool
    # If set, it has a bias and a scale for the pooled patches.
    standardized: bool

    def _weights(self, scope: Scope) -> Iterator[Weight]:
        hidden = self.hidden_size
        yield from scope.replicated("patches", "patch_embedder.input_proj", hidden, CHANNELS * self.patch**2)
        yield scope.tensor("positions", "patch_embedder.position_embedding_table", 2, self.longest, hidden)
        for layer in self._layers(scope, "encoder.layers"):
            yield from self._layer(layer)
        if self.standardized:
            yield from (scope.tensor(name, name, hidden) for name in ("std_bias", "std_scale"))
        projector = "embed_vision.embedding_projection"
        yield from self._outside(scope).replicated("projector", projector, self.output_size, hidden)

    def _layer(self, scope: Scope) -> Iterator[Weight]:
        blocks, shard, dim = self.blocks, scope.model.shard, self.blocks.head_dim
        # Each of these has bounds of its own, so they are not fused.
        for name, module, outputs in (
            ("q", "self_attn.q_proj", (blocks.heads, dim)),
            ("k", "self_attn.k_proj", (blocks.kv_heads, dim)),
            ("v", "self_attn.v_proj", (blocks.kv_heads, dim)),
            ("gate", "mlp.gate_proj", (blocks.inner,)),
            ("up", "mlp.up_proj", (blocks.inner,)),
        ):
            yield from scope.column_parallel(
                name, [scope.rows(f"{module}.linear", outputs, shard.span(outputs[0]))]
            )
            yield from self._bounds(scope, name, module)
        for name, module, inputs in (
            ("out", "self_attn.o_proj", blocks.heads * dim),
            ("down", "mlp.down_proj", blocks.inner),
        ):
            yield from scope.row_parallel(name, f"{module}.linear", inputs)
            yield from self._bounds(scope, name, module)
        # These follow their heads into the kernels' order of rotated pairs.
        norms = [scope.part(f"self_attn.{head}_norm.weight", (dim,)) for head in "qk"]
        paired = [changed(part, view=(2, 2, dim // 4), order=(1, 0, 2)) for part in norms]
        yield scope.weight("head_norms", (2, dim), scope.model.dtype, paired)
        for name, module in (
            ("attention_norm", "input_layernorm"),
            ("after_attention", "post_attention_layernorm"),
            ("mlp_norm", "pre_feedforward_layernorm"),
            ("after_mlp", "post_feedforward_layernorm"),
        ):
            yield scope.norm(name, self.hidden_size, module)

    def _bounds(self, scope: Scope, name: str, module: str) -> Iterator[Weight]:
        if self.clipped:
            bounds = ("input_min", "input_max", "output_min", "output_max")
            parts = [scope.part(f"{module}.{bound}", ()) for bound in bounds]
            yield scope.weight(f"{name}.bounds", (len(bounds),), scope.model.dtype, parts)


class Gemma4Embedder(TowerSpec, frozen=True, kw_only=True):
    """The unified kind of Gemma 4 has no layers. It embeds each token's pixels alone, as one large patch."""

    implementation: ClassVar[str] = "hotseat_engine.models.towers.gemma4:Gemma4Unified"

    blocks: Blocks = Blocks(count=0, heads=0, kv_heads=0, head_dim=0, inner=0, activation="gelu")
    # The checkpoint's module.
    projector: str

    def _weights(self, scope: Scope) -> Iterator[Weight]:
        hidden, pixels = self.hidden_size, CHANNELS * self.patch**2
        yield from _layer_norm(scope, "pixel_norm", "patch_ln1", pixels)
        yield from scope.replicated("patches", "patch_dense", hidden, pixels)
        yield scope.tensor("patches.bias", "patch_dense.bias", hidden)
        yield from _layer_norm(scope, "patch_norm", "patch_ln2", hidden)
        yield scope.tensor("positions", "pos_embedding", self.longest, 2, hidden)
        yield from _layer_norm(scope, "norm", "pos_norm", hidden)
        yield from self._outside(scope).replicated("projector", self.projector, self.output_size, hidden)


def _layer_norm(scope: Scope, name: str, module: str, size: int) -> Iterator[Weight]:
    yield scope.tensor(name, f"{module}.weight", size)
    yield scope.tensor(f"{name}.bias", f"{module}.bias", size)


# Every kind of tower. msgspec needs them in one type to decode a `ModelSpec`.
AnyTower = Idefics3Tower | Gemma3Tower | QwenTower | Gemma4Tower | Gemma4Embedder
