"""Merges copies of single KV blocks into copies of runs of blocks, since each copy has a fixed cost."""

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter

from hotseat_engine.scheduler.batch import BlockCopy


def block_runs(copies: Iterable[BlockCopy]) -> Iterator[tuple[BlockCopy, int]]:
    """Yields the first copy of each run, and its length. The runs leave what the copies would, in order."""
    for kind, group in itertools.groupby(copies, attrgetter("kind")):
        batch = list(group)
        sources, targets = {copy.source for copy in batch}, {copy.target for copy in batch}
        if len(targets) < len(batch) or (kind in ("shift", "clone") and not sources.isdisjoint(targets)):
            # One of them overwrites what another reads or writes, so their order matters.
            yield from ((copy, 1) for copy in batch)
            continue
        batch.sort()
        for _, run in itertools.groupby(enumerate(batch), _offsets):
            (_, first), *rest = run
            yield first, 1 + len(rest)


def _offsets(entry: tuple[int, BlockCopy]) -> tuple[int, int]:
    """These stay the same for as long as both source and target go up by one."""
    index, copy = entry
    return copy.source - index, copy.target - index
