"""What every part of a model knows of the whole, and the `Scope` through which it lists its weights.

Tensor parallelism follows Megatron. A product into a layer's heads or inner columns is *column-parallel*: the
ranks divide its outputs. A product out of them is *row-parallel*: the ranks divide its inputs. So each branch
of a layer ends in one sum over the ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from hotseat_engine.models.formats import Format
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.tensors import DType, Matrix, MatrixSlice, Part, Shape, Shard, Weight


class Naming(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's names outside the layers. A family gives them, and `as_stored` fits them to a file."""

    # The start of the names of the layers and of the final norm.
    prefix: str
    layers: str
    norm: str
    # These two are whole tensor names, without the prefix added.
    embedding: str
    head: str
    # Experts are stored as a matrix each, or stacked in one tensor, whose matrices may be transposed.
    experts: Literal["apart", "joined", "transposed"] = "apart"
    # Patterns for the tensors that a checkpoint may hold and that are not read.
    unread: tuple[str, ...] = ()
    # The checkpoint's number for the first layer. A prediction layer may be numbered after the model's.
    first_layer: int = 0
    # The names and shapes of the checkpoint's scales for quantized KV.
    kv_scales: tuple[tuple[str, Shape], ...] = ()

    def layer_prefix(self, index: int) -> str:
        return f"{self.prefix}{self.layers}.{self.first_layer + index}."


class CommonSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a `ModelSpec` that holds for all of its layers."""

    # The type of the activations, and of every weight that its format does not pack.
    dtype: DType
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied_embeddings: bool
    naming: Naming
    format: Format = Dense()
    # A pair is the alpha and the limit of a clamped SwiGLU.
    activation: Literal["silu", "gelu"] | tuple[float, float] = "silu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    # Logits are bounded by this, through tanh. 0 leaves them unbounded.
    logits_cap: float = 0.0
    # True if a norm's weight is one more than what the checkpoint stores.
    offset_norms: bool = False
    # True if KV is kept in fp8, and not in `dtype`.
    fp8_kv: bool = False
    shard: Shard = Shard()
    # The most draft tokens that a sequence has in one step. A recurrent state must be able to undo them.
    draft_tokens: int = 0


@dataclass(frozen=True)
class Scope:
    """Makes the `Weight`s of one layer, or of the model's ends, for one rank.

    Each method takes the `name` that the tensor has in the image, by which `Builder` finds it again, and the
    checkpoint's name for it. A `module` is a checkpoint's name without its `.weight` or `.bias`.
    """

    model: CommonSpec
    # These are put before names in the image, and before names in the checkpoint.
    prefix: str
    source_prefix: str

    def tensor(self, name: str, source: str, *shape: int) -> Weight:
        """A tensor that every rank holds whole."""
        return self.weight(name, shape, self.model.dtype, [self.part(source, shape)])

    def norm(self, name: str, size: int, *modules: str) -> Weight:
        """The weight of an RMS norm, or those of several norms one after another."""
        parts = [self.part(f"{module}.weight", (size,)) for module in modules]
        shape = (len(modules) * size,)
        if self.model.offset_norms:
            # In 16 bits, adding the one would round most of a small weight away.
            return replace(self.weight(name, shape, "float32", parts), plus=1.0)
        return self.weight(name, shape, self.model.dtype, parts)

    def embedding(self, name: str, source: str, width: int) -> Weight:
        """A table with a row for each token, which the ranks divide."""
        shard, tokens = self.model.shard, self.model.vocab_size
        part = self.part(source, (tokens, width), shard.vocabulary(tokens))
        return self.weight(name, (shard.count(tokens), width), self.model.dtype, [part])

    def part(self, source: str, stored: Shape, *cut: slice) -> Part:
        return Part(self.source_prefix + source, stored, cut)

    def kv_scales(self, k: str, v: str) -> list[Part]:
        """The checkpoint's scales for the keys and values that these two modules make, or none.

        Each is a whole tensor, with one number or one for each head. A stored value times it is the real one.
        As in vLLM, a lone scale serves both.
        """
        stored, attention = dict(self.model.naming.kv_scales), k.rpartition(".")[0]
        spellings = (
            (f"{attention}.k_scale", f"{attention}.v_scale"),
            (f"{k}.k_scale", f"{v}.v_scale"),
            (f"{k}.output_scale", f"{v}.output_scale"),
            (f"{attention}.kv_scale",),
        )
        found = ([name for name in names if self.source_prefix + name in stored] for names in spellings)
        names = max(found, key=len)
        return [self.part(name, stored[self.source_prefix + name]) for name in names[:1] + names[-1:]]

    def weight(self, name: str, shape: Shape, dtype: DType, parts: list[Part]) -> Weight:
        return Weight(self.prefix + name, shape, dtype, parts)

    def rows(self, module: str, outputs: Shape, *cut: slice) -> MatrixSlice:
        """Some rows of a matrix that reads the residual stream, when its rows are seen as `outputs`."""
        return MatrixSlice(f"{self.source_prefix}{module}.weight", outputs, self.model.hidden_size, cut)

    def column_parallel(
        self, name: str, slices: list[MatrixSlice], *, bias: bool = False
    ) -> Iterator[Weight]:
        """One linear layer that computes this rank's `rows` of one matrix, or of several fused together."""
        outputs = sum(rows.row_count for rows in slices)
        yield from self.matrix(name, (outputs, self.model.hidden_size), slices)
        if bias:
            parts = [
                Part(
                    rows.source.removesuffix("weight") + "bias",
                    (math.prod(rows.outputs),),
                    rows.rows,
                    rows.outputs,
                )
                for rows in slices
            ]
            yield self.weight(f"{name}.bias", (outputs,), self.model.dtype, parts)

    def row_parallel(self, name: str, module: str, inputs: int, *, bias: bool = False) -> Iterator[Weight]:
        """A linear layer into the residual stream, from this rank's share of `inputs`."""
        shard, hidden = self.model.shard, self.model.hidden_size
        own = MatrixSlice(
            f"{self.source_prefix}{module}.weight", (hidden,), inputs, columns=shard.span(inputs)
        )
        yield from self.matrix(name, (hidden, shard.count(inputs)), [own])
        if bias:
            # The sum over the ranks must hold the bias once, so every rank but the first has zeros.
            parts = [] if shard.rank else [self.part(f"{module}.bias", (hidden,))]
            yield self.weight(f"{name}.bias", (hidden,), self.model.dtype, parts)

    def replicated(self, name: str, module: str, outputs: int, inputs: int) -> Iterator[Weight]:
        """A linear layer that every rank holds whole."""
        whole = MatrixSlice(f"{self.source_prefix}{module}.weight", (outputs,), inputs)
        return self.matrix(name, (outputs, inputs), [whole])

    def matrix(self, name: str, shape: Shape, slices: list[MatrixSlice]) -> Iterator[Weight]:
        """The tensors in which the model's format keeps a matrix. Every linear layer goes through this."""
        matrix = Matrix(self.prefix + name, shape, slices)
        for weight in self.model.format.weights(matrix, self.model.dtype):
            yield replace(weight, matrix=matrix)
