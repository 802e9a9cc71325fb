"""Gives sequences their KV blocks, and finds the blocks that the prefix cache already has for them.

A preempted sequence leaves its KV in the cache, and later computes again only what has been evicted.
A recurrent state is valid at one position only, so a sequence that has one shares no prefix. It resumes with
all of its blocks, or else from its start.
"""

import itertools
from typing import NamedTuple

from hotseat_engine.scheduler.block_pool import BlockPool, block_key
from hotseat_engine.scheduler.sequence import Sequence, block_table


class Prefix(NamedTuple):
    """The keys of a sequence's first blocks that need no computing, and how many tokens those hold."""

    keys: list[bytes]
    tokens: int


class KVCacheManager:
    """Keeps the block table and the cache keys in each `Sequence`. The blocks come from `block_pool.py`."""

    def __init__(self, pool: BlockPool, block_size: int, state_blocks: int, *, prefix_caching: bool) -> None:
        self._pool = pool
        self._block_size = block_size
        self._state_blocks = state_blocks
        self._shared = prefix_caching and not state_blocks

    def capacity(self, sequence: Sequence) -> int:
        """Returns how many positions the sequence's blocks cover."""
        return len(sequence.blocks) * self._block_size

    def fits_on_host(self, sequence: Sequence) -> bool:
        """Whether host memory has room for all that the sequence has computed."""
        return -(-sequence.computed // self._block_size) + self._state_blocks <= self._pool.host_slots

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Gives the sequence blocks for `length` positions. Returns False if the pool runs out."""
        while len(sequence.blocks) * self._block_size < length:
            if not self._pool.available:
                return False
            sequence.blocks.append(self._pool.take())
        return True

    def admissible_prefix(self, sequence: Sequence) -> Prefix | None:
        """Returns a waiting sequence's cached prefix, or None if the pool lacks blocks for the rest of it."""
        prefix = self._prefix(sequence)
        needed = -(-len(sequence.tokens) // self._block_size) + self._state_blocks
        return prefix if needed - sum(map(self._pool.in_use, prefix.keys)) <= self._pool.available else None

    def admit(self, sequence: Sequence, prefix: Prefix) -> None:
        """Gives a waiting sequence the blocks of its prefix, and blocks for its recurrent state."""
        pool, (keys, computed) = self._pool, prefix
        state = self._state_keys(sequence)
        if state and (computed != sequence.computed or not computed or not all(map(pool.has, state))):
            self._discard(sequence, sequence.keys)
            keys, state, computed = [], [], 0
        shared = pool.take_cached(keys + state)
        sequence.blocks, sequence.computed = block_table(shared[: len(keys)]), computed
        sequence.state = block_table(shared[len(keys) :] or [pool.take() for _ in range(self._state_blocks)])
        # Its tail and state blocks are about to be written to, so their keys no longer describe them.
        self._discard(sequence, [])

    def cache_full_blocks(self, sequence: Sequence, start: int) -> None:
        """Puts the blocks that the sequence has filled since position `start` in the prefix cache."""
        if self._shared:
            for index in range(start // self._block_size, sequence.computed // self._block_size):
                self._pool.cache_block(sequence.blocks[index], self._key(sequence, index))

    def rewind(self, sequence: Sequence) -> None:
        """Undoes a failed step. KV can be written again, but a recurrent state has to start over."""
        if self._state_blocks:
            sequence.computed = 0
            self._discard(sequence, sequence.keys)

    def preempt(self, sequence: Sequence) -> None:
        """Releases the sequence's blocks, under keys by which it finds them again unless they are evicted."""
        full, rest = divmod(sequence.computed, self._block_size)
        keys = [self._key(sequence, index) for index in range(full)] + [_tail_key(sequence)] * bool(rest)
        for block, key in zip(sequence.blocks, keys, strict=False):
            self._pool.cache_block(block, key)
        for block, key in zip(sequence.state, self._state_keys(sequence), strict=True):
            self._pool.cache_block(block, key)
        self._pool.release(sequence.blocks + sequence.state)
        sequence.blocks, sequence.state = block_table(), block_table()

    def release(self, sequence: Sequence) -> None:
        """Releases the blocks of a sequence that has ended."""
        self._pool.release(sequence.blocks + sequence.state)
        self._discard(sequence, [] if self._shared else sequence.keys)

    def _discard(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Drops these keys, and those of the tail and the state that the sequence was preempted with."""
        for key in (_tail_key(sequence), *self._state_keys(sequence), *keys):
            self._pool.discard(key)

    def _prefix(self, sequence: Sequence) -> Prefix:
        # The last token is always computed, for its logits, and so is each token that has yet to be scored.
        most = len(sequence.tokens) - 1
        if sequence.request.scores_prompt:
            most = min(most, sequence.most_computed)
        keys = (self._key(sequence, index) for index in range(most // self._block_size))
        hits, tail = list(itertools.takewhile(self._pool.has, keys)), _tail_key(sequence)
        if len(hits) == sequence.computed // self._block_size and self._pool.has(tail):
            return Prefix([*hits, tail], sequence.computed)
        return Prefix(hits, len(hits) * self._block_size)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        while len(keys) <= index:
            # Without a prefix cache a sequence's keys are its own, and serve only to resume it.
            root = sequence.adapter.encode() if self._shared else b"%d:" % sequence.id
            start = len(keys) * self._block_size
            keys.append(
                block_key(keys[-1] if keys else root, sequence.tokens[start : start + self._block_size])
            )
        return keys[index]

    def _state_keys(self, sequence: Sequence) -> list[bytes]:
        return [b"state %d of %d" % (index, sequence.id) for index in range(self._state_blocks)]


def _tail_key(sequence: Sequence) -> bytes:
    """Returns the key of a preempted sequence's partly filled block, which no other sequence can use."""
    return b"tail of %d" % sequence.id
