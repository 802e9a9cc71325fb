"""One step's inputs, and the values that its layers compute from them once and then share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from torch import Tensor

from hotseat_kernels.interface.attention import Sequences
from hotseat_kernels.interface.kernels import Kernels

Shared = TypeVar("Shared")


@dataclass(frozen=True)
class Inputs(Sequences):
    """The step's sequences, and their tokens. All tensors but `image_features` are int64."""

    # Each [tokens]: the token, its position in its sequence, and the block that holds that position.
    tokens: Tensor
    positions: Tensor
    blocks: Tensor
    # [tokens]: the slot of each token's LoRA adapter, or 0 for none. `adapted` says whether any has one.
    adapters: Tensor
    adapted: bool
    # [tokens]: 1 if the token's sequence has outgrown the model's `rope_switch`, and otherwise 0.
    long: Tensor
    # The indices of the tokens whose logits are wanted.
    logit_rows: Tensor
    # Each sequence's number of draft tokens, and its state's blocks. Both are empty if there is no state.
    drafts: Tensor
    state_tables: Tensor
    # If layers keep only their windows, these are `blocks` and `table_starts` for each of their tables. Each
    # table's starts are padded to an even number, for Triton's alignment.
    window_blocks: Tensor | None = None
    window_starts: Tensor | None = None
    # [3 * tokens]: for M-RoPE, the tokens' times, then their rows and then their columns. RoPE follows
    # `positions` without them.
    rope_positions: Tensor | None = None
    # The indices of the tokens that stand for images, and the tower's features for each, [indices, width].
    image_rows: Tensor | None = None
    image_features: Tensor | None = None
    # [tokens]: the last position that each token sees, in layers that attend to whole tiles.
    last_seen: Tensor | None = None

    def through(self, table: int) -> "Inputs":
        """These inputs for the layers of one block table. Table 0 is that of full attention."""
        if not table:
            return self
        assert self.window_blocks is not None and self.window_starts is not None
        blocks = self.window_blocks.view(-1, len(self.tokens))
        starts = self.window_starts.view(len(blocks), -1)[table - 1, : len(self.lengths)]
        return replace(self, blocks=blocks[table - 1], table_starts=starts)


@dataclass(frozen=True)
class Step:
    """One forward pass, as the layers see it. It keeps what they share, such as the rotary angles."""

    inputs: Inputs
    kernels: Kernels
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, work: Callable[["Step"], Shared]) -> Shared:
        """Returns `work(self)`, which is computed only for the first layer that asks for this key."""
        if key not in self._shared:
            self._shared[key] = work(self)
        return cast(Shared, self._shared[key])
