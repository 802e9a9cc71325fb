"""One rank of a model, as a function of its weights, its blocks and one step's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from hotseat_engine.models.adapters import NO_SLOTS, SlotLayout, Slots
from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.collectives import ALONE, Collectives
from hotseat_engine.models.drafter import DRAFTERS, Drafter
from hotseat_engine.models.layers.adapted import SlotViews
from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.linear import Embedding, Head
from hotseat_engine.models.layers.step import Inputs, Step
from hotseat_engine.models.layout import layout
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.stack import Stack
from hotseat_engine.models.tensors import Weight
from hotseat_engine.models.towers.tower import Tower, build_tower
from hotseat_engine.models.weights import TORCH_DTYPES, views
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import Site
from hotseat_kernels.reference.kernels import REFERENCE


class Decoder:
    """A model's embedding, stack and head, and its drafter and its vision tower if it has them.

    It owns no memory. Its weights, its adapters' slots and its blocks are views of `memory`, which need not
    be mapped, so the decoder outlives a sleep. A forward pass is `hidden` and then `logits`. Read
    `stack/stack.py` next.
    """

    def __init__(
        self,
        spec: ModelSpec,
        memory: Tensor,
        block_size: int,
        collectives: Collectives = ALONE,
        slots: Slots = NO_SLOTS,
    ) -> None:
        self.spec = spec
        self.collectives = collectives
        self.block_size = block_size
        self.plan = plan = block_plan(spec, block_size)
        image = layout(spec)
        self.image_size, first_block = image.size, image.size + slots.total
        self.adapters = _slot_views(spec, slots, memory[image.size : first_block]) if slots.count else None
        blocks = memory.narrow(0, first_block, (len(memory) - first_block) // plan.size * plan.size)
        # All blocks, as [blocks, elements] in the model's dtype. Each layer views them in its cache's dtype.
        self.cache = blocks.view(-1, plan.size).view(TORCH_DTYPES[spec.dtype])

        builder = replace(self._builder(spec, image.weights, memory), adapters=self.adapters)
        self._embed = Embedding(builder, "embedding", spec.embedding_scale)
        self._stack = self._stack_of(spec, builder, plan.places)
        self._head = Head(builder)
        self._products = list(builder.products)
        self.drafter: Drafter | None = None
        if spec.drafter:
            # An assistant reads the target's KV, and so needs its scales.
            reads = spec.drafter.role == "assistant"
            scales = [placed for placed in image.weights if reads and placed[0].name.endswith(".kv_scales")]
            builder = self._builder(spec.drafter, image.drafter + scales, memory)
            stack = self._stack_of(spec.drafter, builder, plan.drafter_places)
            self.drafter = DRAFTERS[spec.drafter.role](stack, builder, self._embed, self._head)
            self._products += builder.products
        self.tower: Tower | None = None
        if spec.tower:
            own = spec.tower.within(spec)
            builder = Builder(
                own, views(image.tower, memory), {}, collectives if own.shard.ranks > 1 else ALONE
            )
            self.tower = build_tower(spec.tower, builder)
            self._products += builder.products

    def hidden(self, inputs: Inputs, kernels: Kernels) -> Tensor:
        """Writes the step's KV and states, and returns each token's final hidden state, [tokens, hidden]."""
        with self._adapted(inputs.adapters if inputs.adapted else None, kernels):
            if inputs.image_features is not None:
                return self._with_images(inputs, inputs.image_features, kernels)
            return self._stack(self._embed(inputs.tokens), Step(inputs, kernels))

    def logits(self, hidden: Tensor, kernels: Kernels = REFERENCE, adapters: Sequence[int] = ()) -> Tensor:
        """Turns final hidden states into logits. `adapters` has each row's slot, unless no row has one."""
        slots = torch.tensor(adapters, pin_memory=hidden.is_cuda) if any(adapters) else None
        with self._adapted(None if slots is None else slots.to(hidden.device, non_blocking=True), kernels):
            return self._head(hidden, kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        """A check for each way in which any part of the model launches a kernel, with repeats."""
        yield from self._embed.checks(trials)
        yield from self._stack.checks(trials, max_model_len)
        if self.drafter:
            yield from self.drafter.checks(trials, max_model_len)
        if self.tower:
            yield from self.tower.checks(trials)
        for product in self._products:
            yield from product.checks(trials)

    def _with_images(self, inputs: Inputs, features: Tensor, kernels: Kernels) -> Tensor:
        tower, rows = self.spec.tower, inputs.image_rows
        assert tower and rows is not None
        if tower.blank_token is not None:
            inputs = replace(inputs, tokens=inputs.tokens.index_fill(0, rows, tower.blank_token))
        embeddings, *deepstack = torch.split(features, self.spec.hidden_size, dim=1)
        embedded = self._embed(inputs.tokens).index_copy_(0, rows, embeddings)
        return self._stack(embedded, Step(inputs, kernels), deepstack)

    def _adapted(self, slots: Tensor | None, kernels: Kernels) -> AbstractContextManager[None]:
        return self.adapters.applied(slots, kernels) if self.adapters and slots is not None else nullcontext()

    def _builder(self, spec: ModelSpec, placed: list[tuple[Weight, int]], memory: Tensor) -> Builder:
        tensors = views(placed, memory)
        constants = {table: tensors[name] for table, name in spec.constants.items()}
        return Builder(spec, tensors, constants, self.collectives, takes_images=bool(spec.tower))

    def _stack_of(self, spec: ModelSpec, builder: Builder, places: tuple[int, ...]) -> Stack:
        caches = [
            LayerCache(self.cache.view(TORCH_DTYPES[cache.dtype]), self.plan, place)
            for cache, place in zip(spec.caches, places, strict=True)
        ]
        return Stack(spec.layers, builder, caches)


def _slot_views(spec: ModelSpec, slots: Slots, memory: Tensor) -> SlotViews:
    sites, entry = {}, 0
    for layer, group in groupby(SlotLayout.of(spec).segments, lambda segment: segment.layer):
        segments = list(group)
        widths = tuple(segment.outputs for segment in segments)
        sites[layer] = Site(entry, segments[0].inputs, segments[0].layer_outputs, widths)
        entry += len(segments)
    return SlotViews(memory.view(slots.count, -1).view(TORCH_DTYPES[spec.dtype]), sites, slots.rank)
