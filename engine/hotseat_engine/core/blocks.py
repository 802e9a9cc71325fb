"""The pool of KV blocks, with the prefix cache in the blocks that no sequence uses."""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by its tokens and, through its parent's key, by all before them."""
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Blocks 1 to `size - 1`. Low blocks go out first, so that a shrink finds the tail empty."""

    def __init__(self) -> None:
        self.size = 0
        self._untouched = 1  # blocks from here on have never been handed out
        self._empty: list[int] = []  # a heap
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return max(self.size - 1, 0) - len(self._users)

    @property
    def usage(self) -> float:
        return len(self._users) / max(self.size - 1, 1)

    def cached(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def in_use(self, block: int) -> bool:
        return block in self._users

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] += 1

    def take(self) -> int:
        """One of the `available` blocks, at the cost of the oldest cached one if none is empty."""
        if self._empty:
            block = heapq.heappop(self._empty)
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block = next(iter(self._idle))
            self._forget(block)
        self._users[block] = 1
        return block

    def remember(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: list[int]) -> None:
        # Last first: a block is of no use once the one before it has left the cache.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    heapq.heappush(self._empty, block)

    def resize(self, size: int) -> None:
        """No sequence may be using a block from `size` on."""
        if size < self._untouched:
            for block in [block for block in self._idle if block >= size]:
                self._forget(block)
            self._empty = sorted(block for block in self._empty if block < size)
            self._untouched = max(size, 1)
        self.size = size

    def _forget(self, block: int) -> None:
        del self._idle[block]
        del self._block_of[self._key_of.pop(block)]
