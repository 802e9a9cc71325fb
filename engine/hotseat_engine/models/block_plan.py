"""Lays out a block of the arena, from the cache spec of each layer of a model and of its drafter."""

import math

from hotseat_engine.models.cache import BlockPlan, PagedCache, StateCache, StatePlan
from hotseat_engine.models.spec import ModelSpec


def block_plan(spec: ModelSpec, positions: int) -> BlockPlan:
    """The plan for blocks of `positions` tokens."""
    size = 0
    states: list[StateCache] = []
    row_sizes: set[int] = set()

    def place(caches: list[PagedCache | StateCache], owners: list[int] | None = None) -> list[int]:
        """Gives each cache its place. One that `reads` takes a place among `owners`, or else among these."""
        nonlocal size
        places: list[int] = []
        for cache in caches:
            row_sizes.add(cache.row_bytes)
            if isinstance(cache, StateCache):
                places.append(len(states))
                states.append(cache)
            elif cache.reads is not None:
                places.append((owners or places)[cache.reads])
            else:
                places.append(size)
                size += cache.arrays * positions * cache.row_bytes
        return places

    places, drafter_places = place(spec.caches), []
    if drafter := spec.drafter:
        drafter_places = place(drafter.caches, places if drafter.role == "assistant" else None)
    # A block is a whole number of every kind of row, so that each layer can see the arena as its own array.
    unit = math.lcm(*row_sizes)
    size = math.ceil(max(size, 1) / unit) * unit
    state = None
    if states:
        (cache,) = set(states)
        state = StatePlan(cache, len(states), spec.draft_tokens, rows_per_block=size // cache.row_bytes)
    return BlockPlan(positions, size, tuple(places), tuple(drafter_places), state)
