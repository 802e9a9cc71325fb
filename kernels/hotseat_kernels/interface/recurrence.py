"""The operations of a layer with a state: its convolution, its scan, and the norm of what that reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Recurrence:
    """A step's sequences, for a layer with a state. All tensors are int64.

    A state is float32 rows in blocks. Its row `r` is at `block * block_stride + r % block_stride`,
    where `block` is entry `r // block_stride` of its table.

    A state never takes in a draft token, so a rejection has nothing to undo. Accepted drafts are replayed
    before the next step's tokens. A sequence's replays are the inputs from `tokens + sequence * spare` on.
    A sequence without tokens has no replays either, and its state is left alone.
    """

    # [sequences + 1]: where each one's tokens begin among the step's.
    query_starts: Tensor
    # Each [sequences]: the position of a sequence's first token (at 0 it has no state yet), how many tokens
    # it replays, and how many of its last tokens are drafts.
    starts: Tensor
    replays: Tensor
    drafts: Tensor
    # [sequences, blocks]
    tables: Tensor
    tokens: int
    # No sequence has more tokens than this.
    longest_query: int
    spare: int
    # The convolution spans this many positions.
    taps: int
    block_stride: int

    @property
    def recent(self) -> int:
        """How many positions' inputs a layer keeps, for its convolution and for replays."""
        return self.taps - 1 + self.spare

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and how far it is from that sequence's first token in the step."""
        tokens = torch.arange(self.tokens, device=self.tables.device)
        owners = torch.searchsorted(self.query_starts[1:], tokens, right=True)
        return owners, tokens - self.query_starts[owners]

    def rows(self, first: int, count: int) -> Tensor:
        """Where each sequence's `count` rows from `first` lie in the cache, as [sequences, count]."""
        own = torch.arange(first, first + count, device=self.tables.device)
        blocks = self.tables.index_select(1, own // self.block_stride)
        return blocks * self.block_stride + own % self.block_stride

    def inputs(self) -> list[list[int]]:
        """The indices of each sequence's inputs, its replays first. This reads tensors on the host."""
        starts = self.query_starts.tolist()
        return [
            [*range(spare := self.tokens + i * self.spare, spare + replays), *range(starts[i], starts[i + 1])]
            for i, replays in enumerate(self.replays.tolist())
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution:
    """The weights that make a scan's operands from a recurrent layer's inputs. All are float32."""

    # [channels, taps], and [channels].
    taps: Tensor
    bias: Tensor | None = None
    # The first channels are this many heads of `key_dim`, which are scaled to unit length after the SiLU.
    unit_heads: int = 0
    # Each [heads]. A time step is `softplus(its input + step_bias)` within the bounds, and over it the state
    # decays by `exp(-step * exp(log_decay))`.
    log_decay: Tensor
    step_bias: Tensor
    least_step: float = 0.0
    most_step: float = math.inf


@dataclass(frozen=True, eq=False)
class GatedNorm:
    """The RMS norm of each group of `size` numbers that a scan has read, and a gate by `silu(z)`."""

    # It covers one group, or all of them.
    weight: Tensor
    eps: float
    size: int
    # True if the gate comes before the norm, and otherwise it comes after.
    gate_first: bool
    # For ranks that share a group: maps this rank's means of squares, [tokens, groups], to the group's.
    across_ranks: Callable[[Tensor], Tensor] | None = None


class Convolve(Protocol):
    def __call__(
        self,
        entered: Tensor,
        rates_and_steps: Tensor | None,
        layer: Convolution,
        states: Tensor,
        first_row: int,
    ) -> tuple[Tensor, Tensor]:
        """Returns a scan's `qkv` and `gates`, and stores the inputs that the next step will need.

        A row of `entered` begins with the channels. `rates_and_steps` is [tokens, 2 * heads]: the logits of
        DeltaNet's learning rates, and the inputs of its time steps. Without it the steps' inputs follow the
        channels, and a step is its own rate, as in Mamba-2. A sequence's recent inputs begin at its
        `first_row`. Each position has its channels and then its gates' inputs, padded to whole rows.
        """


class DeltaRule(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        gates: Tensor,
        states: Tensor,
        first_row: int,
        key_heads: int,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Runs the gated delta rule over a step, and returns [tokens, heads, value_dim].

        `qkv` is [inputs, 2 * key_heads * key_dim + heads * value_dim], with keys of unit length. `gates` is
        float32 [inputs, 2, heads]: the logarithm of each head's decay, and its learning rate. `states` is
        [rows, key_dim]. Each head has `value_dim` rows, and those of the first head begin at a sequence's
        `first_row`. `skip` is float32 [heads]: the share of a token's own value that is added to its result.
        """
