"""The pool of KV blocks. Blocks that no sequence uses hold the prefix cache, which spills to the host."""

import hashlib
import heapq
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

from hotseat_engine.scheduler.batch import BlockCopy
from hotseat_engine.scheduler.offload import HostPool


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Hashes a full block's tokens with its parent's key, so that the key covers the whole prefix."""
    return hashlib.blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Owns the ids of blocks 1 to `size - 1`, their reference counts, and the prefix cache's index.

    Block 0 is kept for padding. Low blocks are handed out first, so that a shrink has few to move. The pool
    copies nothing itself: it lists the copies in `take_copies`. Blocks that it evicts go on to `offload.py`.
    """

    def __init__(self, host_slots: int = 0) -> None:
        self.size = 0
        self._untouched = 1  # blocks from here on have never been handed out
        self._empty: list[int] = []  # a heap
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._spare: OrderedDict[int, None] = OrderedDict()  # the same, but evicted first and never saved
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._host = HostPool(host_slots)
        self._copies: list[BlockCopy] = []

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
    def host_slots(self) -> int:
        return self._host.slots

    @property
    def has_transfers(self) -> bool:
        """Whether a copy is due that the host has to wait for, which is any but a clone."""
        return any(copy.kind != "clone" for copy in self._copies)

    def has(self, key: bytes) -> bool:
        return key in self._block_of or key in self._host

    def in_use(self, key: bytes) -> bool:
        return self._block_of.get(key) in self._users

    def take_copies(self) -> list[BlockCopy]:
        """Hands over the copies that are due. The caller makes them in order, before any step or unmap."""
        copies, self._copies = self._copies, []
        return copies

    def take_cached(self, keys: list[bytes]) -> list[int]:
        """Takes the blocks of keys that the pool `has`. Each that is not `in_use` costs one `available`."""
        # All hits are held first, since making room for one of them could evict another.
        lent = {key: self._host.lend(key) for key in keys if key not in self._block_of}
        for block in (self._block_of[key] for key in keys if key not in lent):
            self._idle.pop(block, None)
            self._spare.pop(block, None)
            self._users[block] += 1
        for key, slot in lent.items():
            block = self.take()
            self._copies.append(BlockCopy("restore", slot, block))
            self.cache_blocks([block], [key])
            # The host keeps its copy, so that evicting the block again needs no copy.
            self._host.give_back(key, slot)
        return [self._block_of[key] for key in keys]

    def take(self) -> int:
        """Takes one of the `available` blocks. If none is empty, it evicts the oldest cached one."""
        if not self._empty and self._untouched < self.size:
            self._empty.append(self._untouched)
            self._untouched += 1
        if not self._empty and self._spare:
            self._forget(next(iter(self._spare)))
        if not self._empty:
            self._evict(1)
        block = heapq.heappop(self._empty)
        self._users[block] = 1
        return block

    def unshare(self, blocks: list[int]) -> list[int]:
        """Exchanges cached blocks that only the caller uses for blocks that it may write to.

        Those are copies. With no room for copies, the cache gives the blocks up, as if it evicted them.
        """
        if self.available >= len(blocks):
            copies = self._clone(blocks)
            self.release(blocks)
            return copies
        self._save(blocks, len(blocks))
        for block in blocks:
            self._forget(block)
        return blocks

    def cache_blocks(self, blocks: Sequence[int], keys: list[bytes]) -> None:
        """Puts each block that has a key in the prefix cache, unless another block already holds that key."""
        for block, key in zip(blocks, keys, strict=False):
            known = self._block_of.setdefault(key, block)
            self._key_of[known] = key
            if known not in self._users:
                self._spare.pop(known, None)
                self._idle[known] = None
                self._idle.move_to_end(known)

    def cache_copies(self, blocks: Sequence[int], keys: list[bytes]) -> None:
        """Caches what these blocks hold now, under new keys: on the device, or else on the host."""
        if self.available >= len(blocks):
            copies = self._clone(blocks)
            self.cache_blocks(copies, keys)
            self.release(copies)
        elif self._host.slots >= len(blocks):
            for block, key in zip(blocks, keys, strict=True):
                self._offload(block, key)

    def discard(self, key: bytes) -> None:
        """Drops a key that nothing will ask for again, from the device and from the host."""
        self._host.discard(key)
        if key in self._block_of:
            self._forget(self._block_of[key])

    def release(self, blocks: Sequence[int], *, spare: bool = False) -> None:
        """Lets go of blocks. `spare` ones stay cached only for as long as nothing else needs their room."""
        cached = self._spare if spare else self._idle
        # The last block is to be evicted first, since a block is of no use without the one before it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    cached[block] = None
                else:
                    heapq.heappush(self._empty, block)

    def resize(self, size: int) -> dict[int, int]:
        """Grows or shrinks the pool, and returns the new id of each moved block. The `used` ones must fit."""
        self.size = size
        if size >= self._untouched:
            return {}
        for block in list(self._spare):
            self._forget(block)
        self._evict(max(self.used + len(self._idle) - max(size - 1, 0), 0))
        gaps = sorted(block for block in self._empty if block < size)
        tail = [block for block in itertools.chain(self._users, self._idle) if block >= size]
        places = dict(zip(tail, gaps[: len(tail)], strict=True))
        for old, new in places.items():
            self._copies.append(BlockCopy("shift", old, new))
            if old in self._users:
                self._users[new] = self._users.pop(old)
            if key := self._key_of.pop(old, None):
                self._key_of[new], self._block_of[key] = key, new
        self._idle = OrderedDict.fromkeys(places.get(block, block) for block in self._idle)
        self._empty, self._untouched = gaps[len(tail) :], max(size, 1)
        return places

    def save_ahead(self, most: int) -> None:
        """Copies to the host up to `most` of the cached blocks that a sleep would, so that it need not."""
        self._save(list(itertools.islice(reversed(self._idle), self._host.slots))[::-1], most)

    def _evict(self, count: int) -> None:
        """Empties the oldest cached blocks. The newest of those go to the host, as many as it holds."""
        leaving = list(itertools.islice(self._idle, count))
        self._save(leaving[max(count - self._host.slots, 0) :], count)
        for block in leaving:
            self._forget(block)

    def _save(self, blocks: list[int], most: int) -> None:
        """Has the host keep these blocks, which come oldest first. It copies at most `most` of them."""
        # Blocks that the host already has are refreshed first, or the rest could push them out.
        for block in blocks:
            self._host.refresh(self._key_of[block])
        for block in blocks:
            if most and self._offload(block, self._key_of[block]):
                most -= 1

    def _offload(self, block: int, key: bytes) -> bool:
        """Has the host keep a block under this key. Returns whether that takes a copy."""
        if (slot := self._host.keep(key)) is not None:
            self._copies.append(BlockCopy("offload", block, slot))
        return slot is not None

    def _clone(self, blocks: Sequence[int]) -> list[int]:
        copies = [self.take() for _ in blocks]
        self._copies += [BlockCopy("clone", *ends) for ends in zip(blocks, copies, strict=True)]
        return copies

    def _forget(self, block: int) -> None:
        del self._block_of[self._key_of.pop(block)]
        if block not in self._users:
            del (self._idle if block in self._idle else self._spare)[block]
            heapq.heappush(self._empty, block)
