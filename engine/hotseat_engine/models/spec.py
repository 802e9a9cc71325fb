"""A whole model as plain numbers and names. A family makes one from a config, and a worker receives it."""

from collections.abc import Iterator
from dataclasses import replace as changed
from typing import ClassVar, Literal

import msgspec
from msgspec.structs import replace

from hotseat_engine.models.cache import PagedCache, StateCache
from hotseat_engine.models.encoders.spec import Encoder
from hotseat_engine.models.heads.spec import Pooler
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.stack.spec import Layer, LayerEmbeddings
from hotseat_engine.models.tensors import MatrixSlice, Shard, Weight
from hotseat_engine.models.towers.spec import AnyTower

Role = Literal["model", "mtp", "assistant"]


class Mtp(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Joins a multi-token prediction layer to its target.

    The layer has its own KV, and uses the target's embedding and head.
    """

    role: ClassVar[Role] = "mtp"

    # The checkpoint's modules.
    embedding_norm: str
    state_norm: str
    entry: str

    def weights(self, scope: Scope) -> Iterator[Weight]:
        hidden = scope.model.hidden_size
        yield scope.norm("embedding_norm", hidden, self.embedding_norm)
        yield scope.norm("state_norm", hidden, self.state_norm)
        yield from scope.replicated("entry", self.entry, hidden, 2 * hidden)


class Assistant(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Joins an assistant model to its target. It has its own head, and the target's embedding and KV."""

    role: ClassVar[Role] = "assistant"

    target_hidden_size: int
    # The checkpoint's modules, which lie outside its prefix.
    entry: str
    exit: str

    def weights(self, scope: Scope) -> Iterator[Weight]:
        root, hidden, target = (
            changed(scope, source_prefix=""),
            scope.model.hidden_size,
            self.target_hidden_size,
        )
        yield from root.replicated("entry", self.entry, hidden, 2 * target)
        yield from root.replicated("exit", self.exit, target, hidden)


class ModelSpec(CommonSpec, frozen=True, kw_only=True):
    """One rank's view of a model. Its weights, its caches and its footprint all follow from this."""

    layers: tuple[Layer, ...]
    max_positions: int
    # With LongRoPE, a sequence of more tokens than this is *long*, and all of its KV differs. Otherwise 0.
    rope_switch: int = 0
    # If set, layers with a sliding window keep no more than that window, in block tables of their own.
    trims_windows: bool = False
    layer_embeddings: LayerEmbeddings | None = None
    # A drafter shares this model's weight image and blocks.
    drafter: "ModelSpec | None" = None
    # Set in a drafter that continues from its target's final hidden states.
    link: Mtp | Assistant | None = None
    # Set in a model that embeds or reranks. It takes the place of the head, and the model then keeps no KV.
    pooler: Pooler | None = None
    # Set in a model like BERT, which always has a pooler and has no `layers`.
    encoder: Encoder | None = None
    # Set in a model that takes images. The tower's weights follow the model's and the drafter's in the image.
    tower: AnyTower | None = None

    @property
    def task(self) -> Literal["generate", "embed", "rerank"]:
        return self.pooler.task if self.pooler else "generate"

    @property
    def role(self) -> Role:
        return self.link.role if self.link else "model"

    @property
    def layer_embedding_size(self) -> int:
        return self.layer_embeddings.size if self.layer_embeddings else 0

    @property
    def caches(self) -> list[PagedCache | StateCache]:
        """The cache of each layer."""
        return [layer.mixer.cache(self) for layer in self.layers]

    @property
    def has_state(self) -> bool:
        return any(isinstance(cache, StateCache) for cache in self.caches)

    @property
    def has_mrope(self) -> bool:
        """True if images move its RoPE positions away from its cache's, so steps need `rope_positions`."""
        return bool(self.tower) and any(each.rope and each.rope.sections for each in self._attentions)

    @property
    def whole_tiles(self) -> bool:
        """True if the tokens of a tile see each other, so no chunk may end within one."""
        return bool(self.tower) and any(each.whole_tiles for each in self._attentions)

    @property
    def constants(self) -> dict[tuple[float, ...], str]:
        """The mixers' tables of constants, each with its name. The image holds equal tables only once."""
        tables = dict.fromkeys(table for layer in self.layers for table in layer.mixer.constants)
        tables |= dict.fromkeys(self.encoder.constants if self.encoder else ())
        return {table: f"constants.{index}" for index, table in enumerate(tables)}

    def weights(self) -> Iterator[Weight]:
        """This rank's tensors in the order of the image, without the drafter's and the tower's."""
        yield from self.encoder.weights(self) if self.encoder else self._decoder_weights()
        if self.pooler:
            yield from self.pooler.weights()
        for table, name in self.constants.items():
            yield Weight(name, (len(table),), "float32", [], constants=table)

    def _decoder_weights(self) -> Iterator[Weight]:
        ends = Scope(self, "", self.naming.prefix)
        yield ends.norm("norm", self.hidden_size, self.naming.norm)
        if self.role != "mtp":
            yield from self._embedding_and_head()
        if self.link:
            yield from self.link.weights(ends)
        if self.layer_embeddings:
            yield from self.layer_embeddings.weights(ends, len(self.layers))
        for index, layer in enumerate(self.layers):
            yield from layer.weights(Scope(self, f"layers.{index}.", self.naming.layer_prefix(index)))

    def with_shard(self, shard: Shard) -> "ModelSpec":
        return replace(self, shard=shard, drafter=self.drafter and self.drafter.with_shard(shard))

    def for_rank(self, rank: int) -> "ModelSpec":
        return self.with_shard(replace(self.shard, rank=rank))

    @property
    def _attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def _embedding_and_head(self) -> Iterator[Weight]:
        root, tokens, hidden = Scope(self, "", ""), self.vocab_size, self.hidden_size
        yield root.embedding("embedding", self.naming.embedding, hidden)
        if not (self.tied_embeddings or self.pooler):
            own = MatrixSlice(self.naming.head, (tokens,), hidden, (self.shard.vocabulary(tokens),))
            yield from root.matrix("head", (self.shard.count(tokens), hidden), [own])
