"""One rank of a model, as a function of its weights, its blocks and one step's inputs."""

from torch import Tensor

from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.collectives import ALONE, Collectives
from hotseat_engine.models.drafter import Drafter
from hotseat_engine.models.layers.linear import Embedding, Head
from hotseat_engine.models.layers.step import Inputs, Step
from hotseat_engine.models.layout import layout
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.stack import Stack
from hotseat_engine.models.weights import TORCH_DTYPES, views
from hotseat_kernels.interface import Kernels


class Decoder:
    """Owns no memory: its weights and its blocks are views of `memory`, which need not be mapped."""

    def __init__(
        self, spec: ModelSpec, memory: Tensor, block_size: int, collectives: Collectives = ALONE
    ) -> None:
        self.spec = spec
        self.collectives = collectives
        self.block_size = block_size
        self.plan = plan = block_plan(spec, block_size)
        image = layout(spec)
        blocks = memory.narrow(0, image.size, (len(memory) - image.size) // plan.size * plan.size)
        # [blocks, elements]
        self.cache = blocks.view(-1, plan.size).view(TORCH_DTYPES[spec.dtype])
        tensors = views(image.weights, memory)
        self._embed = Embedding(spec, tensors["embedding"], spec.embedding_scale, collectives)
        self.stack = Stack(spec, tensors, self.cache, plan, plan.keys, collectives)
        self.logits = Head(spec, tensors, collectives)
        self.drafter: Drafter | None = None
        if spec.drafter:
            keys = plan.keys if spec.drafter.role == "assistant" else plan.drafter_keys
            stack = Stack(spec.drafter, views(image.drafter, memory), self.cache, plan, keys, collectives)
            self.drafter = Drafter(stack, self._embed, self.logits, collectives)

    def hidden(self, inputs: Inputs, kernels: Kernels) -> Tensor:
        """Writes the step's KV and states, and returns each token's final state, [tokens, hidden]."""
        return self.stack(self._embed(inputs.tokens), Step(inputs, kernels))
