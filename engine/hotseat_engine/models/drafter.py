"""A model that guesses its target's next tokens, from tokens alone or from the target's final states."""

from dataclasses import replace

import torch
from torch import Tensor

from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.layers.linear import Embedding, Head
from hotseat_engine.models.layers.step import Inputs, Step
from hotseat_engine.models.stack.stack import Stack
from hotseat_kernels.interface import Kernels


class Drafter:
    def __init__(self, stack: Stack, embed: Embedding, head: Head, collectives: Collectives) -> None:
        """Takes the target's embedding and head, for the roles that lack their own."""
        self.stack, spec, tensors = stack, stack.spec, stack.tensors
        self._head = head if spec.role == "mtp" else Head(spec, tensors, collectives)
        self._embed = embed
        if spec.role == "model":
            self._embed = Embedding(spec, tensors["embedding"], spec.embedding_scale, collectives)

    def __call__(self, inputs: Inputs, states: Tensor | None, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """The picks' logits, and the states that another pass goes on from.

        With `states`, each position has its own final state and the token that follows it.
        """
        spec, tensors, x = self.stack.spec, self.stack.tensors, self._embed(inputs.tokens)
        if spec.role != "model":
            if states is None:
                raise ValueError(f"an {spec.role} drafter needs its target's final states")
            if spec.role == "mtp":
                x = kernels.norm(x, tensors["embedding_norm"], spec.norm_eps)
                states = kernels.norm(states, tensors["state_norm"], spec.norm_eps)
            else:
                # It asks from that token's position, which has no KV yet.
                inputs = replace(inputs, positions=inputs.positions + 1)
            x = kernels.linear(torch.cat((x, states), dim=1), tensors["entry"])
        hidden = self.stack(x, Step(inputs, kernels)).index_select(0, inputs.picks)
        state = kernels.linear(hidden, tensors["exit"]) if spec.role == "assistant" else hidden
        return self._head(hidden, kernels), state
