"""One rank of a model, as a function of its weights, its blocks and one step's inputs."""

from collections.abc import Iterator

from torch import Tensor

from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.collectives import ALONE, Collectives
from hotseat_engine.models.drafter import DRAFTERS, Drafter
from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.linear import Embedding, Head
from hotseat_engine.models.layers.step import Inputs, Step
from hotseat_engine.models.layout import layout
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.stack import Stack
from hotseat_engine.models.tensors import Weight
from hotseat_engine.models.weights import TORCH_DTYPES, views
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface import Kernels


class Decoder:
    """A model's embedding, stack and head, and its drafter if it has one.

    It owns no memory. Its weights and its blocks are views of `memory`, which need not be mapped, so the
    decoder outlives a sleep. A forward pass is `hidden` and then `logits`. Read `stack/stack.py` next.
    """

    def __init__(
        self, spec: ModelSpec, memory: Tensor, block_size: int, collectives: Collectives = ALONE
    ) -> None:
        self.spec = spec
        self.collectives = collectives
        self.block_size = block_size
        self.plan = plan = block_plan(spec, block_size)
        image = layout(spec)
        blocks = memory.narrow(0, image.size, (len(memory) - image.size) // plan.size * plan.size)
        # All blocks, as [blocks, elements] in the model's dtype. Each layer views them in its cache's dtype.
        self.cache = blocks.view(-1, plan.size).view(TORCH_DTYPES[spec.dtype])

        builder = self._builder(spec, image.weights, memory)
        self._embed = Embedding(builder, "embedding", spec.embedding_scale)
        self._stack = self._stack_of(spec, builder, plan.places)
        self.logits = Head(builder)
        self._products = list(builder.products)
        self.drafter: Drafter | None = None
        if spec.drafter:
            builder = self._builder(spec.drafter, image.drafter, memory)
            stack = self._stack_of(spec.drafter, builder, plan.drafter_places)
            self.drafter = DRAFTERS[spec.drafter.role](stack, builder, self._embed, self.logits)
            self._products += builder.products

    def hidden(self, inputs: Inputs, kernels: Kernels) -> Tensor:
        """Writes the step's KV and states, and returns each token's final hidden state, [tokens, hidden]."""
        return self._stack(self._embed(inputs.tokens), Step(inputs, kernels))

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        """A check for each way in which the model or its drafter launches a kernel, with repeats."""
        yield from self._stack.checks(trials, max_model_len)
        if self.drafter:
            yield from self.drafter.checks(trials, max_model_len)
        for product in self._products:
            yield from product.checks(trials)

    def _builder(self, spec: ModelSpec, placed: list[tuple[Weight, int]], memory: Tensor) -> Builder:
        tensors = views(placed, memory)
        constants = {table: tensors[name] for table, name in spec.constants.items()}
        return Builder(spec, tensors, constants, self.collectives)

    def _stack_of(self, spec: ModelSpec, builder: Builder, places: tuple[int, ...]) -> Stack:
        caches = [
            LayerCache(self.cache.view(TORCH_DTYPES[cache.dtype]), self.plan, place)
            for cache, place in zip(spec.caches, places, strict=True)
        ]
        return Stack(spec.layers, builder, caches)
