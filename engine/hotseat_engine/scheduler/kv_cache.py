"""Gives sequences their blocks, and leaves those blocks to the prefix cache when they are done with them.

A sequence has up to three kinds, all from one pool. Full attention has a table that grows with the sequence.
Sliding windows have tables that let go of their oldest blocks. A recurrent state has a fixed number.
"""

from hotseat_engine.contract import Windows
from hotseat_engine.scheduler.batch import WindowTable
from hotseat_engine.scheduler.block_pool import BlockPool
from hotseat_engine.scheduler.prefix_cache import Prefix, PrefixCache
from hotseat_engine.scheduler.sequence import Sequence, block_table

_NO_WINDOWS = Windows(tables=0, behind=0, blocks=0)


class KVCacheManager:
    """Keeps the block tables in each `Sequence`.

    The blocks come from `block_pool.py`, and their keys from `prefix_cache.py`.
    """

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        state_blocks: int,
        windows: Windows | None,
        *,
        prefix_caching: bool,
    ) -> None:
        self._pool = pool
        self._block_size = block_size
        self._state_blocks = state_blocks
        self._windows = windows or _NO_WINDOWS
        self._shared = prefix_caching
        self._prefixes = PrefixCache(pool, block_size, state_blocks, windows, shared=prefix_caching)

    def capacity(self, sequence: Sequence) -> int:
        """Returns up to which position the sequence's blocks reach."""
        if not (window := sequence.window):
            return len(sequence.blocks) * self._block_size
        stop = window.first + len(window.blocks) // self._windows.tables
        return (stop if self._windows.only else min(stop, len(sequence.blocks))) * self._block_size

    def fits_on_host(self, sequence: Sequence) -> bool:
        """Whether host memory has room for all that the sequence has computed."""
        return self._blocks_needed(sequence.computed, sequence.computed) <= self._pool.host_slots

    def new_blocks(self, sequence: Sequence) -> int:
        """Returns how many of the pool's available blocks a waiting sequence would take."""
        return self._new_blocks(sequence, self._prefixes.longest(sequence))

    def admissible_prefix(self, sequence: Sequence) -> Prefix | None:
        """Returns a waiting sequence's cached prefix, or None if the pool lacks blocks for the rest of it."""
        prefix = self._prefixes.longest(sequence)
        return prefix if self._new_blocks(sequence, prefix) <= self._pool.available else None

    def awaits(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Whether a waiting sequence could go on from the snapshot that a running one is to take next."""
        for other in running if self._state_blocks else ():
            if (point := self._next_snapshot(other)) and sequence.computed < point <= sequence.most_cached:
                index = point // self._block_size - 1
                if self._prefixes.key(sequence, index) == self._prefixes.key(other, index):
                    return True
        return False

    def would_share(self, sequence: Sequence, other: Sequence, start: int) -> bool:
        """Whether a waiting sequence has use for a block that the other has filled from position `start`."""
        index = start // self._block_size
        is_full = index < min(other.computed, sequence.most_cached) // self._block_size
        return is_full and self._prefixes.key(sequence, index) == self._prefixes.key(other, index)

    def admit(self, sequence: Sequence, prefix: Prefix) -> None:
        """Gives a waiting sequence the blocks of its prefix, and those of its recurrent state."""
        pool, keys = self._pool, prefix.keys
        block_of = dict(zip(keys, pool.take_cached(keys), strict=True))
        # What it was preempted with is its own to change. What another sequence has left has to be copied.
        self._prefixes.forget_pause(sequence)
        others = [key for key in prefix.written if pool.has(key)]
        block_of.update(zip(others, pool.unshare([block_of[key] for key in others]), strict=True))

        sequence.computed = prefix.tokens
        sequence.blocks = block_table(block_of[key] for key in prefix.full)
        state = [block_of[key] for key in prefix.state] or [pool.take() for _ in range(self._state_blocks)]
        sequence.state = block_table(state)
        if self._windows.tables:
            blocks = block_table(block_of[key] for key in prefix.window)
            sequence.window = WindowTable(self._window_start(prefix.tokens), blocks)
        if self._shared and (sequence.window or sequence.state):
            sequence.resume_points = self._prefixes.resume_points(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        """Gives the sequence the blocks that it cannot run without. Returns False if the pool runs out.

        Those are for all its tokens, but that a window needs room only for a short chunk at a time.
        """
        length = len(sequence.tokens)
        if not (window := sequence.window):
            return self._grow_full(sequence, length)
        stop = min(length, (window.first + self._windows.blocks) * self._block_size)
        return self._grow_full(sequence, length) and self._grow_window(window, stop)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Gives the sequence blocks for `length` positions. Returns False if the pool runs out."""
        window = sequence.window
        return self._grow_full(sequence, length) and (not window or self._grow_window(window, length))

    def fit_chunk(self, sequence: Sequence, count: int) -> int:
        """Returns how many of a prompt's next `count` tokens a step can take, and gives them blocks.

        A chunk is only as long as the pool has blocks for its windows, and it ends where a snapshot is due.
        """
        stop = min(sequence.computed + count, self._next_snapshot(sequence) or len(sequence.tokens))
        self.grow(sequence, stop)
        return min(stop, self.capacity(sequence)) - sequence.computed

    def slide(self, sequence: Sequence) -> None:
        """Releases the blocks that have left the windows. Only those that a resume point needs are valued."""
        window, tables, size = sequence.window, self._windows.tables, self._block_size
        if not window or (first := self._window_start(sequence.computed)) <= window.first:
            return
        for offset, index in enumerate(range(window.first, first)):
            needed = any(
                0 < point // size - index <= self._windows.behind for point in sequence.resume_points
            )
            self._pool.release(window.blocks[offset * tables : (offset + 1) * tables], spare=not needed)
        sequence.window = WindowTable(first, window.blocks[(first - window.first) * tables :])

    def cache_computed(self, sequence: Sequence, start: int) -> None:
        """Puts what the sequence has computed since position `start` in the prefix cache."""
        if not self._shared or start // self._block_size == sequence.computed // self._block_size:
            return
        filled = range(start // self._block_size, sequence.computed // self._block_size)
        keys = [self._prefixes.key(sequence, index) for index in filled]
        self._pool.cache_blocks(sequence.blocks[filled.start : filled.stop], keys)
        if filled.start == (sequence.cached_tokens or 0) // self._block_size:
            self._prefixes.note_fork(sequence, filled.start)
        if window := sequence.window:
            skipped = (filled.start - window.first) * self._windows.tables
            self._pool.cache_blocks(window.blocks[skipped:], self._prefixes.window_keys(keys))
        if sequence.state and sequence.computed in sequence.resume_points:
            keys = self._prefixes.at(sequence, sequence.computed).state
            if self._lacks_snapshot(keys):
                self._pool.cache_copies(sequence.state, keys)

    def rewind(self, sequence: Sequence) -> None:
        """Undoes a failed step. KV can be written again, but a state has to go back to a snapshot."""
        if self._state_blocks:
            sequence.computed = 0
        if sequence.finished:
            self.release(sequence)
        elif self._state_blocks:
            self.release(sequence)
            self.admit(sequence, self.admissible_prefix(sequence) or self._prefixes.at(sequence, 0))

    def preempt(self, sequence: Sequence) -> None:
        """Releases the sequence's blocks, under keys by which it finds them again unless they are evicted."""
        self._cache_as(sequence, self._prefixes.paused(sequence))
        self._release_blocks(sequence)

    def release(self, sequence: Sequence) -> None:
        """Releases the blocks of a sequence that has ended. Its state stays, for the chat's next turn."""
        if self._shared and sequence.state and not sequence.failed:
            prefix = self._prefixes.at(sequence, sequence.computed)
            if self._lacks_snapshot(prefix.state):
                self._cache_as(sequence, prefix)
        self._release_blocks(sequence)
        self._prefixes.forget_pause(sequence)
        for key in [] if self._shared else sequence.keys + self._prefixes.window_keys(sequence.keys):
            self._pool.discard(key)

    def _new_blocks(self, sequence: Sequence, prefix: Prefix) -> int:
        needed = self._blocks_needed(prefix.tokens, len(sequence.tokens))
        return needed - sum(map(self._pool.in_use, prefix.keys))

    def _blocks_needed(self, computed: int, length: int) -> int:
        """Returns how many blocks `reserve` leaves a sequence with."""
        windows, count = self._windows, -(-length // self._block_size)
        in_window = min(count - self._window_start(computed), windows.blocks)
        return count * (not windows.only) + windows.tables * in_window + self._state_blocks

    def _window_start(self, computed: int) -> int:
        return max(computed // self._block_size - self._windows.behind, 0)

    def _next_snapshot(self, sequence: Sequence) -> int | None:
        if not sequence.state or not (points := sequence.resume_points) or points[-1] <= sequence.computed:
            return None
        return next(point for point in points if point > sequence.computed)

    def _grow_full(self, sequence: Sequence, length: int) -> bool:
        while len(sequence.blocks) * self._block_size < length and not self._windows.only:
            if not self._pool.available:
                return False
            sequence.blocks.append(self._pool.take())
        return True

    def _grow_window(self, window: WindowTable, length: int) -> bool:
        tables = self._windows.tables
        while (window.first + len(window.blocks) // tables) * self._block_size < length:
            if self._pool.available < tables:
                return False
            window.blocks.extend([self._pool.take() for _ in range(tables)])
        return True

    def _lacks_snapshot(self, keys: list[bytes]) -> bool:
        """Whether the cache lacks a part of a snapshot. The rest is then dropped, since two must not mix.

        Two states for the same tokens can differ in how many accepted drafts they have yet to take in.
        """
        if all(map(self._pool.has, keys)):
            return False
        for key in keys:
            self._pool.discard(key)
        return True

    def _cache_as(self, sequence: Sequence, prefix: Prefix) -> None:
        self.slide(sequence)
        self._pool.cache_blocks(sequence.blocks, prefix.full)
        self._pool.cache_blocks(sequence.window.blocks if sequence.window else (), prefix.window)
        self._pool.cache_blocks(sequence.state, prefix.state)

    def _release_blocks(self, sequence: Sequence) -> None:
        self.slide(sequence)
        window = sequence.window.blocks if sequence.window else ()
        self._pool.release([*sequence.blocks, *window, *sequence.state])
        sequence.blocks, sequence.window, sequence.state = block_table(), None, block_table()
