"""The keys under which a sequence's blocks are cached, and the search for the longest cached prefix.

Full attention can go on from any block that is cached. Other layers need more at that position: a sliding
window the blocks within it, and a recurrent state a snapshot. Those are too large to keep for every
position, so a prompt keeps them at a few *resume points*.
"""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from hotseat_engine.contract import Windows
from hotseat_engine.scheduler.block_pool import BlockPool, block_key
from hotseat_engine.scheduler.sequence import Sequence

# A prompt has resume points at its middle, and after that this many blocks before its end.
_DISTANCES = (8, 64, 512)
# A resume point that would save fewer blocks than this is not worth having.
_LEAST_GAP = 2
# This many forks are remembered. A block is not worth copying for less than this share of its tokens.
_FORKS, _LEAST_SHARED = 256, 1 / 4


class Prefix(NamedTuple):
    """The keys of all that a sequence needs in order to go on after its first `tokens`."""

    tokens: int
    # These are in the order of the sequence's tables.
    full: list[bytes]
    window: list[bytes]
    state: list[bytes]
    # Those among them whose blocks the next token changes: the state's, and the partly filled ones.
    written: list[bytes]

    @property
    def keys(self) -> list[bytes]:
        return self.full + self.window + self.state


class PrefixCache:
    """Names blocks by all that has shaped them, and looks those names up in the pool."""

    def __init__(
        self, pool: BlockPool, block_size: int, state_blocks: int, windows: Windows | None, *, shared: bool
    ) -> None:
        self._pool = pool
        self._block_size = block_size
        self._state_blocks = state_blocks
        self._has_full = not (windows and windows.only)
        self._window_tables, self._behind = (windows.tables, windows.behind) if windows else (0, 0)
        self._shared = shared
        # After the keys at which prompts have lately left the cache, the tokens of the block that came next.
        self._forks: OrderedDict[bytes, list[int]] = OrderedDict()

    def longest(self, sequence: Sequence) -> Prefix:
        """Returns the longest prefix of a waiting sequence that needs no computing."""
        best = next(self._cached_prefixes(sequence))
        if sequence.computed > best.tokens:
            paused = self.paused(sequence)
            if all(map(self._pool.has, paused.keys)):
                return paused
        return best

    def at(self, sequence: Sequence, tokens: int) -> Prefix:
        """Returns the keys by which any sequence finds this one's first `tokens`."""
        return self._prefix(sequence, tokens, self._end_key(sequence, tokens))

    def paused(self, sequence: Sequence) -> Prefix:
        """Returns the keys of a preempted sequence. Those that are `written` are for it alone."""
        return self._prefix(sequence, sequence.computed, _pause_key(sequence))

    def forget_pause(self, sequence: Sequence) -> None:
        end = _pause_key(sequence)
        for key in (end, *self.window_keys([end]), *self._state_keys(end)):
            self._pool.discard(key)

    def key(self, sequence: Sequence, index: int) -> bytes:
        """Returns the key of a full block in the table of full attention. All other keys derive from it."""
        keys, size = sequence.keys, self._block_size
        while len(keys) <= index:
            parent, start = keys[-1] if keys else self._root(sequence), len(keys) * size
            keys.append(_extended(parent, sequence, start, start + size))
        return keys[index]

    def note_fork(self, sequence: Sequence, index: int) -> None:
        """Remembers the first block that a sequence has filled itself, since others may begin it alike.

        A system prompt ends within a block. A window or a state could not go on from there.
        """
        if index and not (sequence.window or sequence.state or sequence.spans):
            parent, start = self.key(sequence, index - 1), index * self._block_size
            self._forks[parent] = sequence.tokens[start : start + self._block_size]
            self._forks.move_to_end(parent)
            if len(self._forks) > _FORKS:
                self._forks.popitem(last=False)

    def window_keys(self, keys: list[bytes]) -> list[bytes]:
        return [b"%b window %d" % (key, table) for key in keys for table in range(self._window_tables)]

    def resume_points(self, sequence: Sequence) -> list[int]:
        """Returns where the sequence starts, and then where later prompts are likely to part from it."""
        size, prompt, points = self._block_size, sequence.request.tokens, [sequence.computed]
        # A chat's next turn often lacks the last few tokens, with which the template opened the reply.
        last = (len(prompt) - 1 - size // 2) // size * size
        middle = len(prompt) // 2
        likely = [middle, *(max(len(prompt) - blocks * size, middle) for blocks in _DISTANCES)]
        # An earlier prompt has parted from this one here.
        likely.append(self._known_blocks(sequence) * size)
        # The first message, which is the system prompt, ends with a token that would also end a reply.
        likely += [prompt.index(token) for token in sequence.request.stop_tokens.intersection(prompt)]
        for point in sorted(position // size * size for position in likely):
            if points[-1] + _LEAST_GAP * size <= point < last:
                points.append(point)
        return [*points, last] if last > points[-1] else points

    def _cached_prefixes(self, sequence: Sequence) -> Iterator[Prefix]:
        """Yields the prefixes that the cache has for any sequence, from the longest to the empty one."""
        size, count = self._block_size, self._known_blocks(sequence)
        if forked := self._into_fork(sequence, count):
            yield forked
        # A sequence that ends leaves its state where it is, which may be within a block.
        within = range(min((count + 1) * size - 1, sequence.most_cached), count * size, -1)
        for tokens in within if self._state_blocks else ():
            if self._has_state(sequence, tokens):
                prefix = self.at(sequence, tokens)
                if all(map(self._pool.has, prefix.keys)):
                    yield prefix
        while count:
            if not self._has_state(sequence, count * size):
                count -= 1
            elif (gap := self._first_gap(sequence, count)) is not None:
                count = gap
            else:
                break
        yield self.at(sequence, count * size)

    def _into_fork(self, sequence: Sequence, count: int) -> Prefix | None:
        """Returns `count` known blocks and the start of the fork's block after them, if there is one."""
        if not count or sequence.spans or not (theirs := self._forks.get(self.key(sequence, count - 1))):
            return None
        start = count * self._block_size
        own = sequence.tokens[start : min(start + self._block_size, sequence.most_cached)]
        shared = sum(itertools.takewhile(bool, map(operator.eq, own, theirs)))
        key = block_key(sequence.keys[count - 1], theirs)
        # The pool gives the block itself away when it has no room for a copy, so nobody may be using it.
        if shared < _LEAST_SHARED * self._block_size or not self._pool.has(key) or self._pool.in_use(key):
            return None
        return Prefix(start + shared, [*sequence.keys[:count], key], [], [], [key])

    def _known_blocks(self, sequence: Sequence) -> int:
        """Returns for how many of the sequence's first blocks full attention lacks no KV."""
        most = sequence.most_cached // self._block_size
        if not self._has_full:
            return most
        keys = (self.key(sequence, index) for index in range(most))
        return len(list(itertools.takewhile(self._pool.has, keys)))

    def _has_state(self, sequence: Sequence, tokens: int) -> bool:
        end = self._end_key(sequence, tokens)
        return all(map(self._pool.has, self._state_keys(end)))

    def _first_gap(self, sequence: Sequence, count: int) -> int | None:
        """Returns the first block that is missing from the window after `count` blocks, if any is."""
        for index in range(max(count - self._behind, 0), count):
            if not all(map(self._pool.has, self.window_keys([self.key(sequence, index)]))):
                return index
        return None

    def _prefix(self, sequence: Sequence, tokens: int, end: bytes) -> Prefix:
        if not tokens:
            return Prefix(0, [], [], [], [])
        count, rest = divmod(tokens, self._block_size)
        tail, state = [end] * bool(rest), list(self._state_keys(end))
        keys = [self.key(sequence, index) for index in range(count)] + tail
        window = self.window_keys(keys[max(count - self._behind, 0) :])
        written = tail * self._has_full + self.window_keys(tail) + state
        return Prefix(tokens, keys * self._has_full, window, state, written)

    def _end_key(self, sequence: Sequence, tokens: int) -> bytes:
        """Returns a key for exactly the sequence's first `tokens`."""
        count, rest = divmod(tokens, self._block_size)
        parent = self.key(sequence, count - 1) if count else self._root(sequence)
        return _extended(parent, sequence, tokens - rest, tokens) if rest else parent

    def _root(self, sequence: Sequence) -> bytes:
        """Without a prefix cache a sequence's keys are its own, and serve only to resume it."""
        owner = (sequence.adapter, sequence.request.cache_salt) if self._shared else sequence.id
        # The quotes keep a salt from passing for an adapter, or for tokens.
        return ascii((owner, sequence.long)).encode()

    def _state_keys(self, end: bytes) -> Iterator[bytes]:
        return (b"%b state %d" % (end, index) for index in range(self._state_blocks))


def _extended(parent: bytes, sequence: Sequence, start: int, stop: int) -> bytes:
    """Returns the key after these positions. Placeholders are all alike, so it takes in their tiles too."""
    for span in sequence.spans_in(start, stop) if sequence.spans else ():
        parent = block_key(parent + span.key, [span.start])
    return block_key(parent, sequence.tokens[start:stop])


def _pause_key(sequence: Sequence) -> bytes:
    return b"pause of %d" % sequence.id
