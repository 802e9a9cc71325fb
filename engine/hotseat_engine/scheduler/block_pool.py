"""The pool of KV blocks, with the prefix cache in the blocks that no sequence uses, and in host memory."""

import hashlib
import heapq
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

from hotseat_engine.scheduler.batch import BlockCopy
from hotseat_engine.scheduler.offload import HostPool


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by its tokens and, through its parent's key, by all before them."""
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Blocks 1 to `size - 1`. Low blocks go out first, so that a shrink has few to move."""

    def __init__(self, host_slots: int = 0) -> None:
        self.size = 0
        self._untouched = 1  # blocks from here on have never been handed out
        self._empty: list[int] = []  # a heap
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._host = HostPool(host_slots)
        self._moves: list[BlockCopy] = []

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return max(self.size - 1, 0) - self.used

    @property
    def usage(self) -> float:
        return self.used / max(self.size - 1, 1)

    @property
    def has_moves(self) -> bool:
        return bool(self._moves)

    def has(self, key: bytes) -> bool:
        return key in self._block_of or key in self._host

    def in_use(self, key: bytes) -> bool:
        return self._block_of.get(key) in self._users

    def moves(self) -> list[BlockCopy]:
        """The copies that the calls so far count on. Make them in this order, before any step or unmap."""
        moves, self._moves = self._moves, []
        return moves

    def take_cached(self, keys: list[bytes]) -> list[int]:
        """Takes up blocks that it `has`. Each one that is not `in_use` costs one of the `available`."""
        # All are secured first, since making room for one pushes others out.
        lent = {key: self._host.lend(key) for key in keys if key not in self._block_of}
        for block in (self._block_of[key] for key in keys if key not in lent):
            self._idle.pop(block, None)
            self._users[block] += 1
        for key, slot in lent.items():
            block = self.take()
            self._moves.append(BlockCopy("restore", slot, block))
            self.cache_block(block, key)
            # The host keeps its copy, so that the block can leave again for nothing.
            self._host.give_back(key, slot)
        return [self._block_of[key] for key in keys]

    def take(self) -> int:
        """One of the `available` blocks, at the cost of the oldest cached one if none is empty."""
        if not self._empty and self._untouched < self.size:
            self._empty.append(self._untouched)
            self._untouched += 1
        if not self._empty:
            self._evict(1)
        block = heapq.heappop(self._empty)
        self._users[block] = 1
        return block

    def cache_block(self, block: int, key: bytes) -> None:
        known = self._block_of.setdefault(key, block)
        self._key_of[known] = key
        if known in self._idle:
            self._idle.move_to_end(known)

    def discard(self, key: bytes) -> None:
        """Nothing will ask for this key again."""
        self._host.discard(key)
        if key in self._block_of:
            self._forget(self._block_of[key])

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a block is of no use once the one before it has left the cache.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    heapq.heappush(self._empty, block)

    def resize(self, size: int) -> dict[int, int]:
        """Returns the new places of the blocks from `size` on. Those that are `used` must fit."""
        self.size = size
        if size >= self._untouched:
            return {}
        self._evict(max(self.used + len(self._idle) - max(size - 1, 0), 0))
        gaps = sorted(block for block in self._empty if block < size)
        tail = [block for block in itertools.chain(self._users, self._idle) if block >= size]
        places = dict(zip(tail, gaps[: len(tail)], strict=True))
        for old, new in places.items():
            self._moves.append(BlockCopy("shift", old, new))
            if old in self._users:
                self._users[new] = self._users.pop(old)
            if key := self._key_of.pop(old, None):
                self._key_of[new], self._block_of[key] = key, new
        self._idle = OrderedDict.fromkeys(places.get(block, block) for block in self._idle)
        self._empty, self._untouched = gaps[len(tail) :], max(size, 1)
        return places

    def _evict(self, count: int) -> None:
        """Empties the oldest cached blocks. The newest of those go to the host, as many as it holds."""
        leaving = list(itertools.islice(self._idle, count))
        saved = leaving[max(count - self._host.slots, 0) :]
        # Those that are there already must not be pushed out by the rest, only to be copied again.
        for block in saved:
            self._host.refresh(self._key_of[block])
        for block in saved:
            if (slot := self._host.keep(self._key_of[block])) is not None:
                self._moves.append(BlockCopy("offload", block, slot))
        for block in leaving:
            self._forget(block)

    def _forget(self, block: int) -> None:
        del self._block_of[self._key_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            heapq.heappush(self._empty, block)
