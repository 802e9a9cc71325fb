"""One rank of a model that embeds or reranks, as a function of its weights and one step's texts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from hotseat_engine.models.collectives import ALONE, Collectives
from hotseat_engine.models.encoders.layer import EncoderStack
from hotseat_engine.models.heads.layer import PoolingHead
from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.layers.packed import PackedInputs, State
from hotseat_engine.models.layout import layout
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.packed import PackedStack
from hotseat_engine.models.weights import views
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels


class Stack(Protocol):
    """An encoder's layers or a decoder's, from tokens to final hidden states."""

    @property
    def layers(self) -> Sequence[Callable[[State, PackedInputs, Kernels], State]]: ...

    def embed(self, inputs: PackedInputs, kernels: Kernels) -> State: ...

    def hidden(self, state: State, kernels: Kernels) -> Tensor: ...

    def checks(self, trials: Trials) -> Iterator[Check]: ...


class PoolingModel:
    """A stack of layers and a pooling head, with no KV.

    Its weights are views of `memory`, which need not be mapped, so it outlives a sleep. A forward pass is
    `embed`, then `layer` for each of `depth`, and then `head`. All that passes between them is the state, so
    a worker can pause a long text between two layers. Read `encoders/layer.py` or `stack/packed.py` next.
    """

    def __init__(self, spec: ModelSpec, memory: Tensor, collectives: Collectives = ALONE) -> None:
        assert spec.pooler
        image = layout(spec)
        tensors = views(image.weights, memory)
        constants = {table: tensors[name] for table, name in spec.constants.items()}
        builder = Builder(spec, tensors, constants, collectives)
        self._stack: Stack = (
            EncoderStack(spec.encoder, builder)
            if spec.encoder
            else PackedStack(spec.layers, builder, causal=not spec.pooler.bidirectional)
        )
        self._head, self._products = PoolingHead(spec.pooler, builder), builder.products
        self.spec, self.collectives, self.image_size = spec, collectives, image.size
        self.depth, self.width = len(self._stack.layers), spec.pooler.width(spec.hidden_size)

    def embed(self, inputs: PackedInputs, kernels: Kernels) -> State:
        return self._stack.embed(inputs, kernels)

    def layer(self, index: int, state: State, inputs: PackedInputs, kernels: Kernels) -> State:
        return self._stack.layers[index](state, inputs, kernels)

    def head(self, state: State, inputs: PackedInputs, kernels: Kernels) -> Tensor:
        """Returns float32 [texts, width], which is the same on every rank."""
        return self._head(self._stack.hidden(state, kernels), inputs)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        """A check for each way in which the model launches a kernel, with repeats."""
        yield from self._stack.checks(trials)
        for product in self._products:
            yield from product.checks(trials)
