"""The models that guess a target's next tokens, for speculative decoding. Each role has a class."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.layers.linear import Embedding, Head
from hotseat_engine.models.layers.step import Inputs, Step
from hotseat_engine.models.spec import Role
from hotseat_engine.models.stack.stack import Stack
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels


class Drafter(Protocol):
    def __call__(self, inputs: Inputs, states: Tensor | None, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Returns the logits at `inputs.logit_rows`, and the hidden states that another pass continues from.

        `states` has the final hidden state of each position, and `inputs` then has the token that follows it.
        """

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        """A check for each way in which the drafter launches a kernel, apart from its linear layers."""


class DraftModel:
    """A small model with the target's vocabulary. It needs only the tokens."""

    def __init__(self, stack: Stack, builder: Builder, target_embed: Embedding, target_head: Head) -> None:
        self._stack, self._head = stack, Head(builder)
        self._embed = Embedding(builder, "embedding", builder.model.embedding_scale)

    def __call__(self, inputs: Inputs, states: Tensor | None, kernels: Kernels) -> tuple[Tensor, Tensor]:
        hidden = self._stack(self._embed(inputs.tokens), Step(inputs, kernels)).index_select(
            0, inputs.logit_rows
        )
        return self._head(hidden, kernels), hidden

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        return self._stack.checks(trials, max_model_len)


class MtpDrafter:
    """A multi-token prediction layer, between the target's own embedding and head."""

    def __init__(self, stack: Stack, builder: Builder, target_embed: Embedding, target_head: Head) -> None:
        self._stack, self._embed, self._head = stack, target_embed, target_head
        self._embedding_norm, self._state_norm = builder.norm("embedding_norm"), builder.norm("state_norm")
        self._entry = builder.linear("entry")

    def __call__(self, inputs: Inputs, states: Tensor | None, kernels: Kernels) -> tuple[Tensor, Tensor]:
        states = self._state_norm(_required(states, "mtp"), kernels)
        x = self._embedding_norm(self._embed(inputs.tokens), kernels)
        x = self._entry(torch.cat((x, states), dim=1), kernels)
        hidden = self._stack(x, Step(inputs, kernels)).index_select(0, inputs.logit_rows)
        return self._head(hidden, kernels), hidden

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield self._state_norm.check(trials)
        yield from self._stack.checks(trials, max_model_len)


class AssistantDrafter:
    """A narrow model that attends to the target's KV, and writes none of its own."""

    def __init__(self, stack: Stack, builder: Builder, target_embed: Embedding, target_head: Head) -> None:
        self._stack, self._embed, self._head = stack, target_embed, Head(builder)
        self._entry, self._exit = builder.linear("entry"), builder.linear("exit")

    def __call__(self, inputs: Inputs, states: Tensor | None, kernels: Kernels) -> tuple[Tensor, Tensor]:
        x = self._entry(
            torch.cat((self._embed(inputs.tokens), _required(states, "assistant")), dim=1), kernels
        )
        # The query has the position of the following token, which has no KV yet.
        inputs = replace(inputs, positions=inputs.positions + 1)
        hidden = self._stack(x, Step(inputs, kernels)).index_select(0, inputs.logit_rows)
        return self._head(hidden, kernels), self._exit(hidden, kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        return self._stack.checks(trials, max_model_len)


# Each is given the target's embedding and head, and uses them if it lacks its own.
DRAFTERS: dict[Role, Callable[[Stack, Builder, Embedding, Head], Drafter]] = {
    "model": DraftModel,
    "mtp": MtpDrafter,
    "assistant": AssistantDrafter,
}


def _required(states: Tensor | None, role: Role) -> Tensor:
    if states is None:
        raise ValueError(f"an {role} drafter needs its target's final states")
    return states
