"""Continuous batching: which tokens of which sequences the next step computes."""

import itertools
from collections import OrderedDict
from dataclasses import replace

from hotseat_engine.core.batch import Piece
from hotseat_engine.core.blocks import BlockPool, block_key
from hotseat_engine.core.messages import Finish, Generate, Stats, Token
from hotseat_engine.core.sequence import Batch, Sequence, table

# Decodes and their drafts fill at most this much of a step, so that prompts always move too.
_DRAFTING_SHARE = 0.75


class Scheduler:
    """First come, first served. When KV runs out the newest sequence is parked.

    A parked sequence leaves its KV to the cache, and later computes again only what has left that. A
    recurrent state is good at one position alone, so such a sequence shares no prefix, and resumes with all
    of its blocks or from its start.
    """

    def __init__(
        self,
        *,
        block_size: int,
        max_num_seqs: int,
        prefix_caching: bool = True,
        host_slots: int = 0,
        state_blocks: int = 0,
        draft_tokens: int = 0,
    ) -> None:
        self.pool = BlockPool(host_slots)
        self._block_size = block_size
        self._max_num_seqs = max_num_seqs
        self._prefix_caching = prefix_caching and not state_blocks
        self._state_blocks = state_blocks
        self._draft_tokens = draft_tokens
        self._sequences: dict[int, Sequence] = {}
        # In order. Any of them may be aborted, which must not take a search.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: list[Sequence] = []
        self._preemptions = self._computed = 0
        self._others_waited = True

    def add(self, order: Generate) -> None:
        sequence = self._sequences[order.request] = Sequence(order, list(order.tokens))
        self._waiting[sequence] = None

    def remove(self, request: int) -> None:
        sequence = self._sequences.pop(request, None)
        if sequence is not None:
            sequence.finished = True
            if sequence.blocks:
                self._running.remove(sequence)
            else:
                del self._waiting[sequence]
            self.pool.release(sequence.blocks + sequence.state)
            self._discard(sequence, [] if self._prefix_caching else sequence.keys)

    def resize(self, blocks: int) -> None:
        """Vacates every block from `blocks` on. It parks only the sequences that the rest cannot hold."""
        while self.pool.used > max(blocks - 1, 0):
            self._park(self._running[-1])
        if places := self.pool.resize(blocks):
            for sequence in self._running:
                sequence.blocks = table(places.get(block, block) for block in sequence.blocks)
                sequence.state = table(places.get(block, block) for block in sequence.state)

    def schedule(self, max_tokens: int) -> Batch:
        batch: Batch = []
        budget = max_tokens
        while budget and (len(batch) < len(self._running) or self._admit()):
            sequence = self._running[len(batch)]
            if not self._extend(sequence):
                break
            if len(sequence.tokens) < sequence.order.apart_until:
                # Suspects and the others take steps in turn.
                self._others_waited = not (batch and self._others_waited)
                return [(sequence, sequence.piece(max_tokens))] if self._others_waited else batch
            batch.append((sequence, self._with_drafts(sequence, budget, max_tokens)))
            budget -= len(batch[-1][1].tokens)
        return batch

    def schedule_ahead(self, before: Batch) -> tuple[Batch, list[int]]:
        """The step after `before`, whose picks are not known yet, and which of them each piece is to be fed.

        It is empty unless that step would only decode the same sequences, in blocks that are to spare.
        """
        batch: Batch = []
        rows, running = [], 0
        for row, (sequence, piece) in enumerate(before):
            if sequence.finished:
                continue
            running += 1
            order, length = sequence.order, len(sequence.tokens)
            if piece.sampling is None or length < order.apart_until:
                return [], []
            if length + 1 < order.limit:
                batch.append(
                    (sequence, Piece([0], length, sequence.blocks, piece.sampling, state=sequence.state))
                )
                rows.append(row)
        full = [sequence for sequence, piece in batch if len(piece.blocks) * self._block_size <= piece.start]
        if running < len(self._running) or len(full) > self.pool.available:
            return [], []
        if self._waiting and (len(batch) < running or self._admissible()):
            return [], []
        for sequence in full:
            sequence.blocks.append(self.pool.take())
        return batch, rows

    def record(self, batch: Batch, picked: list[int | None]) -> list[Token]:
        """Takes in a step's results: one token for each piece that sampled. Drafts count for nothing."""
        results = []
        picks = iter(picked)
        for sequence, piece in batch:
            count = len(piece.tokens) - piece.drafts
            self._computed += count
            token = next(picks) if piece.sampling else None
            if sequence.finished:
                # The step ran ahead of the one that ended it.
                continue
            sequence.computed += count
            sequence.reached = max(sequence.reached, sequence.computed)
            filled = sequence.computed % self._block_size < count
            if filled and (token is not None or not piece.sampling):
                self._remember(sequence, piece)
            if piece.sampling:
                finish = self._append(sequence, token)
                results.append(
                    Token(sequence.order.request, token, finish, sequence.cached or 0, sequence.began)
                )
                if finish:
                    self.remove(sequence.order.request)
        return results

    def rewind(self, failed: Batch) -> None:
        """A step that failed can be run again over its KV, but it may have advanced states."""
        if self._state_blocks:
            for sequence, _ in failed:
                sequence.computed = 0
                self._discard(sequence, sequence.keys)

    def room_for_drafts(self, sequence: Sequence) -> int:
        """How many could follow its tokens: each needs its KV, and a token after it within the limit."""
        if sequence.finished or len(sequence.tokens) > sequence.computed + 1:
            return 0
        reach = min(len(sequence.blocks) * self._block_size, sequence.order.limit - 1)
        return max(min(self._draft_tokens, reach - len(sequence.tokens)), 0)

    def stats(self) -> Stats:
        stats = Stats(len(self._running), self.pool.usage, self._preemptions, self._computed)
        self._preemptions = self._computed = 0
        return stats

    def _admissible(self) -> tuple[list[bytes], int] | None:
        """The cached prefix of the next waiting sequence, if it has a place and blocks for all of it."""
        if not self._waiting or not self.pool.size or len(self._running) >= self._max_num_seqs:
            return None
        sequence = next(iter(self._waiting))
        hits, computed = self._cached_prefix(sequence)
        needed = self._blocks_for(sequence) + self._state_blocks - sum(map(self.pool.in_use, hits))
        return (hits, computed) if needed <= self.pool.available else None

    def _admit(self) -> bool:
        """Starts the next waiting sequence, if it can."""
        if (prefix := self._admissible()) is None:
            return False
        sequence, (hits, computed) = self._waiting.popitem(last=False)[0], prefix
        state = sequence.state_keys(self._state_blocks)
        if state and (computed != sequence.computed or not computed or not all(map(self.pool.has, state))):
            self._discard(sequence, sequence.keys)
            hits, state, computed = [], [], 0
        shared = self.pool.share(hits + state)
        sequence.blocks, sequence.computed = table(shared[: len(hits)]), computed
        sequence.state = table(shared[len(hits) :] or [self.pool.take() for _ in range(self._state_blocks)])
        # Those blocks are about to be written to.
        self._discard(sequence, [])
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self._running.append(sequence)
        return True

    def _extend(self, sequence: Sequence) -> bool:
        """Gives a running sequence blocks for all its tokens. False if it had to give way itself."""
        while len(sequence.blocks) < self._blocks_for(sequence):
            if self.pool.available:
                sequence.blocks.append(self.pool.take())
                continue
            newest = self._running[-1]
            self._park(newest)
            self._preemptions += 1
            if newest is sequence:
                return False
        return True

    def _with_drafts(self, sequence: Sequence, budget: int, max_tokens: int) -> Piece:
        """Drafts take only the blocks and the part of a step that are to spare."""
        piece = sequence.piece(budget)
        if not self._draft_tokens or not piece.sampling:
            return piece
        # For these drafts, the token after them, and the next drafts, which a drafter writes KV for.
        reach = len(sequence.tokens) + len(sequence.drafts) + 1 + self._draft_tokens
        while self.pool.available and len(sequence.blocks) * self._block_size < min(
            reach, sequence.order.limit
        ):
            sequence.blocks.append(self.pool.take())
        share = int(_DRAFTING_SHARE * max_tokens) // len(self._running) - 1
        count = min(self.room_for_drafts(sequence), share, budget - len(piece.tokens))
        drafts = sequence.drafts[: max(count, 0)]
        return replace(piece, tokens=piece.tokens + drafts, drafts=len(drafts))

    def _park(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        full, rest = divmod(sequence.computed, self._block_size)
        keys = [self._key(sequence, index) for index in range(full)] + [sequence.tail_key] * bool(rest)
        for block, key in zip(sequence.blocks, keys, strict=False):
            self.pool.remember(block, key)
        for block, key in zip(sequence.state, sequence.state_keys(self._state_blocks), strict=True):
            self.pool.remember(block, key)
        self.pool.release(sequence.blocks + sequence.state)
        sequence.blocks, sequence.state = table(), table()
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _discard(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Drops these keys, and those of what it was parked with."""
        for key in (sequence.tail_key, *sequence.state_keys(self._state_blocks), *keys):
            self.pool.discard(key)

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[bytes], int]:
        """The keys of its first blocks that need no computing, and how many tokens those hold."""
        # The last token is always computed, for its logits, and so is each that has yet to be scored.
        most = (
            min(len(sequence.tokens) - 1, sequence.reached)
            if sequence.order.scores_prompt
            else len(sequence.tokens) - 1
        )
        keys = (self._key(sequence, index) for index in range(most // self._block_size))
        hits = list(itertools.takewhile(self.pool.has, keys))
        if len(hits) == sequence.computed // self._block_size and self.pool.has(sequence.tail_key):
            return [*hits, sequence.tail_key], sequence.computed
        return hits, len(hits) * self._block_size

    def _remember(self, sequence: Sequence, piece: Piece) -> None:
        if self._prefix_caching:
            for index in range(piece.start // self._block_size, sequence.computed // self._block_size):
                self.pool.remember(sequence.blocks[index], self._key(sequence, index))

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        # Without a prefix cache a sequence's keys are its own, and serve only to resume it.
        root = b"" if self._prefix_caching else b"%d:" % sequence.order.request
        while len(keys) <= index:
            start = len(keys) * self._block_size
            keys.append(
                block_key(keys[-1] if keys else root, sequence.tokens[start : start + self._block_size])
            )
        return keys[index]

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_size)

    @staticmethod
    def _append(sequence: Sequence, token: int | None) -> Finish | None:
        if token is None:
            return "error"
        sequence.tokens.append(token)
        sequence.drafts = []
        if token in sequence.order.stop_tokens:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.order.limit else None
