"""What a layer keeps from one step to the next, and where that lies in a block of the arena.

Each mixer states its needs as a `CacheSpec`. `block_plan.py` makes one `BlockPlan` from those of all layers.
"""

import math
from dataclasses import dataclass

from hotseat_engine.contract import Windows
from hotseat_engine.models.tensors import ITEM_SIZE, Element, Shape


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One layer's cache on one rank. It is made of rows, so that the layer can see the arena as an array."""

    # The shape of one row.
    shape: Shape
    dtype: Element
    # How far back a token needs the cache: this many positions, its own included. 0 means all of them.
    window: int = 0

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]


@dataclass(frozen=True, kw_only=True)
class PagedCache(CacheSpec):
    """A cache that grows with its sequence: each position has a row in each of `arrays`, such as K and V."""

    arrays: int
    # If set, the layer has no rows of its own and reads those of the layer with this index.
    reads: int | None = None


@dataclass(frozen=True, kw_only=True)
class StateCache(CacheSpec):
    """A cache of fixed size for each sequence: a recurrent state, and the inputs of the last `window`."""

    state_rows: int
    # The rows that one position's inputs take.
    input_rows: int


@dataclass(frozen=True)
class StatePlan:
    """The order of the rows in one sequence's state blocks.

    Row 0 holds how many tokens the state has taken in. Then come all layers' *recent* inputs: those that are
    still within the window, and those of draft tokens. Last come all layers' recurrent states.
    """

    # All layers with a state have this same cache.
    cache: StateCache
    layers: int
    # There is room for the inputs of this many draft tokens.
    spare: int
    rows_per_block: int

    @property
    def recent(self) -> int:
        """How many positions' inputs each layer keeps."""
        return self.cache.window - 1 + self.spare

    def first_recent_row(self, layer: int) -> int:
        """`layer` counts only the layers that have a state."""
        return 1 + layer * self.recent * self.cache.input_rows

    def first_state_row(self, layer: int) -> int:
        return self.first_recent_row(self.layers) + layer * self.cache.state_rows


@dataclass(frozen=True)
class BlockPlan:
    """What a block holds: `positions` rows of the paged caches of one table, or a part of a state.

    Table 0 has the layers that keep every position. Those that keep only a window fill further tables. All
    kinds of block have one size and come from one pool, so all are preempted, moved and offloaded alike.
    """

    positions: int
    # The bytes of one block.
    size: int
    # Each layer's place. For a paged cache, see `locate`. For a state it is the layer's index among those
    # that have one.
    places: tuple[int, ...]
    drafter_places: tuple[int, ...]
    state: StatePlan | None
    windows: Windows | None = None

    def locate(self, place: int) -> tuple[int, int]:
        """A paged cache's table, and the byte in a block at which its arrays begin, one after another."""
        return divmod(place, self.size)

    @property
    def state_blocks(self) -> int:
        """How many blocks one sequence's state takes."""
        state = self.state
        return math.ceil(state.first_state_row(state.layers) / state.rows_per_block) if state else 0
