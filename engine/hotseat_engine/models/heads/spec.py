"""A pooling model's head: how a text's hidden states become one vector, and the stages that it then passes.

A head is small and decides the answer's last digits, so every rank holds all of it, in float32.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec

from hotseat_engine.models.activations import Nonlinearity
from hotseat_engine.models.tensors import Part, Shape, Weight

# A decoder's feed-forward takes this many tokens at a time, so that a long text needs little memory for it.
FEED_TOKENS = 8192
# These are sentence-transformers' names.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Nonlinearity | Literal["identity", "tanh", "sigmoid"]


class Projection(msgspec.Struct, frozen=True, tag=True):
    """A linear layer and its activation."""

    # The checkpoint's module. One in a stage's own file has that folder before it, as in `2_Dense/linear`.
    module: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: Function = "identity"

    def weights(self, name: str) -> Iterator[Weight]:
        yield _whole(name, f"{self.module}.weight", (self.outputs, self.inputs))
        if self.bias:
            yield _whole(f"{name}.bias", f"{self.module}.bias", (self.outputs,))


class TokenLogits(msgspec.Struct, frozen=True, tag=True):
    """A language model's logit for the token `yes`, less that for `no`. Only those rows of its head load."""

    # The checkpoint's tensor, and its shape.
    source: str
    stored: Shape
    yes: int
    no: int | None

    def weights(self, name: str) -> Iterator[Weight]:
        tokens = [token for token in (self.yes, self.no) if token is not None]
        parts = [Part(self.source, self.stored, (slice(token, token + 1),)) for token in tokens]
        yield Weight(name, (len(tokens), self.stored[1]), "float32", parts)


class LayerNorm(msgspec.Struct, frozen=True, tag=True):
    module: str
    inputs: int
    eps: float
    bias: bool = True

    def weights(self, name: str) -> Iterator[Weight]:
        yield _whole(name, f"{self.module}.weight", (self.inputs,))
        if self.bias:
            yield _whole(f"{name}.bias", f"{self.module}.bias", (self.inputs,))


class Normalize(msgspec.Struct, frozen=True, tag=True):
    """Scales the vector to a length of 1."""

    def weights(self, name: str) -> Iterator[Weight]:
        return iter(())


Stage = Projection | TokenLogits | LayerNorm | Normalize


class Pooler(msgspec.Struct, frozen=True, kw_only=True):
    task: Literal["embed", "rerank"]
    # The results of several modes are joined end to end.
    modes: tuple[Mode, ...]
    stages: tuple[Stage, ...] = ()
    # This turns a reranker's logit into its score. The front applies it, since a request may turn it off.
    activation: Literal["identity", "sigmoid", "tanh"] = "identity"
    # True if a decoder's tokens also attend to those that follow them, as an encoder's always do.
    bidirectional: bool = False

    @property
    def normalizes(self) -> bool:
        """True if its embeddings have a length of 1, which a shortened one should have too."""
        return bool(self.stages) and isinstance(self.stages[-1], Normalize)

    def width(self, hidden_size: int) -> int:
        """How many numbers a text's result has."""
        width = len(self.modes) * hidden_size
        for stage in self.stages:
            if isinstance(stage, Projection | TokenLogits):
                width = stage.outputs if isinstance(stage, Projection) else 1
        return width

    def weights(self) -> Iterator[Weight]:
        for index, stage in enumerate(self.stages):
            yield from stage.weights(f"pooler.{index}")


def _whole(name: str, source: str, shape: Shape) -> Weight:
    return Weight(name, shape, "float32", [Part(source, shape)])
