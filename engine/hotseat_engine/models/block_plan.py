"""Lays out the blocks of the arena, from the cache spec of each layer of a model and of its drafter."""

import math

from hotseat_engine.contract import Windows
from hotseat_engine.models.cache import BlockPlan, PagedCache, StateCache, StatePlan
from hotseat_engine.models.spec import ModelSpec

# Beyond its window, a request is sure of room for a chunk of this many tokens. Longer ones take free blocks.
_LEAST_CHUNK = 256


def block_plan(spec: ModelSpec, positions: int) -> BlockPlan:
    """The plan for blocks of `positions` tokens. Windows get tables of their own if that saves memory."""
    whole = _plan(spec, positions, trims=False)
    trimmed = _plan(spec, positions, trims=True) if spec.trims_windows else whole
    if windows := trimmed.windows:
        longest = math.ceil(spec.max_positions / positions)
        blocks = longest * (not windows.only) + windows.tables * min(longest, windows.blocks)
        if blocks * trimmed.size < longest * whole.size:
            return trimmed
    return whole


def _plan(spec: ModelSpec, positions: int, *, trims: bool) -> BlockPlan:
    caches = spec.caches + (spec.drafter.caches if spec.drafter else [])
    owners = _owners(spec, caches)
    sizes = {
        layer: cache.arrays * positions * cache.row_bytes
        for layer, cache in enumerate(caches)
        if isinstance(cache, PagedCache) and cache.reads is None
    }
    # KV is kept as far back as any layer that reads it looks.
    unbounded = {owner for owner, cache in zip(owners, caches, strict=True) if not (trims and cache.window)}
    full = {layer: size for layer, size in sizes.items() if layer in unbounded}
    windowed = {layer: size for layer, size in sizes.items() if layer not in unbounded}

    # Table 0 sets the size of a block, since it alone grows without end and so must waste nothing.
    size = max([sum((full or windowed).values()), *windowed.values(), 1])
    # A block is a whole number of every kind of row, so that each layer can see the arena as its own array.
    size += -size % math.lcm(*(cache.row_bytes for cache in caches))
    places = _places(full, size, first_table=0) | _places(windowed, size, first_table=1)
    windows = None
    if windowed:
        widest = max(cache.window for owner, cache in zip(owners, caches, strict=True) if owner in windowed)
        tables, behind = max(places.values()) // size, math.ceil((widest - 1) / positions)
        # A tile that must not be split may begin anywhere in a block.
        chunk = max(_LEAST_CHUNK, spec.tower.max_tokens + positions if spec.tower and spec.whole_tiles else 0)
        windows = Windows(tables, behind, behind + math.ceil(chunk / positions), only=not full)

    states = {layer: cache for layer, cache in enumerate(caches) if isinstance(cache, StateCache)}
    places |= {layer: index for index, layer in enumerate(states)}
    state = None
    if states:
        (cache,) = set(states.values())
        state = StatePlan(cache, len(states), spec.draft_tokens, rows_per_block=size // cache.row_bytes)
    every, target = tuple(places[owner] for owner in owners), len(spec.layers)
    return BlockPlan(positions, size, every[:target], every[target:], state, windows)


def _owners(spec: ModelSpec, caches: list[PagedCache | StateCache]) -> list[int]:
    """The layer whose cache each layer uses. A drafter's layers are counted on from its target's."""
    owners: list[int] = []
    for layer, cache in enumerate(caches):
        if isinstance(cache, PagedCache) and cache.reads is not None:
            # An assistant names a layer of its target, and any other drafter one of its own.
            own = spec.drafter and spec.drafter.role != "assistant" and layer >= len(spec.layers)
            owners.append(owners[cache.reads + (len(spec.layers) if own else 0)])
        else:
            owners.append(layer)
    return owners


def _places(sizes: dict[int, int], block: int, first_table: int) -> dict[int, int]:
    """Puts the layers one after another. One that does not fit in the rest of a block starts a new table."""
    places, place = {}, first_table * block
    for layer, size in sizes.items():
        if place % block + size > block:
            place += -place % block
        places[layer] = place
        place += size
    return places
