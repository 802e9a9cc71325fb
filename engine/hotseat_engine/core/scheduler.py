"""Continuous batching: which tokens of which sequences the next step computes."""

from collections import deque
from dataclasses import dataclass, field

from hotseat_engine.core.batch import Piece
from hotseat_engine.core.blocks import BlockPool, block_key
from hotseat_engine.core.messages import Finish, Generate, Stats, Token


@dataclass(eq=False, slots=True)
class Sequence:
    order: Generate
    tokens: list[int]
    # How many of the tokens have their KV in `blocks`.
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    # The prefix-cache keys of its first full blocks.
    keys: list[bytes] = field(default_factory=list)
    # What the prefix cache gave it when it first ran.
    cached: int | None = None

    def piece(self, budget: int) -> Piece:
        tokens = self.tokens[self.computed : self.computed + budget]
        last = self.computed + len(tokens) == len(self.tokens)
        return Piece(tokens, self.computed, self.blocks, self.order.sampling if last else None)


Batch = list[tuple[Sequence, Piece]]


class Scheduler:
    """First come, first served. When KV runs out the newest sequence gives way, to be computed again."""

    def __init__(self, *, block_size: int, max_num_seqs: int, prefix_caching: bool = True) -> None:
        self.pool = BlockPool()
        self._block_size = block_size
        self._max_num_seqs = max_num_seqs
        self._prefix_caching = prefix_caching
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._preemptions = 0
        self._others_waited = True

    def add(self, order: Generate) -> None:
        sequence = self._sequences[order.request] = Sequence(order, list(order.tokens))
        self._waiting.append(sequence)

    def remove(self, request: int) -> None:
        sequence = self._sequences.pop(request, None)
        if sequence is not None:
            (self._running if sequence.blocks else self._waiting).remove(sequence)
            self.pool.release(sequence.blocks)

    def resize(self, blocks: int) -> None:
        """Vacates every block from `blocks` on. With none, all sequences wait for the next turn."""
        if blocks < self.pool.size:
            for sequence in self._running[::-1]:
                if max(sequence.blocks) >= blocks:
                    self._park(sequence)
        self.pool.resize(blocks)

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
            batch.append((sequence, sequence.piece(budget)))
            budget -= len(batch[-1][1].tokens)
        return batch

    def record(self, batch: Batch, picked: list[int | None]) -> list[Token]:
        """Takes in a step's results: one token for each piece that sampled."""
        results = []
        picks = iter(picked)
        for sequence, piece in batch:
            sequence.computed += len(piece.tokens)
            token = next(picks) if piece.sampling else None
            if token is not None or not piece.sampling:
                self._remember(sequence, piece)
            if piece.sampling:
                finish = self._append(sequence, token)
                results.append(Token(sequence.order.request, token, finish, sequence.cached or 0))
                if finish:
                    self.remove(sequence.order.request)
        return results

    def stats(self) -> Stats:
        preemptions, self._preemptions = self._preemptions, 0
        return Stats(len(self._running), self.pool.usage, preemptions)

    def _admit(self) -> bool:
        """Starts the next waiting sequence, if there are blocks for all of it."""
        if not self._waiting or len(self._running) >= self._max_num_seqs:
            return False
        sequence = self._waiting[0]
        hits = self._cached_prefix(sequence)
        if self._blocks_for(sequence) - sum(map(self.pool.in_use, hits)) > self.pool.available:
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits
        sequence.computed = len(hits) * self._block_size
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self._running.append(self._waiting.popleft())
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

    def _park(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self._waiting.appendleft(sequence)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        # The last token is always computed, for its logits.
        for index in range((len(sequence.tokens) - 1) // self._block_size):
            block = self.pool.cached(self._key(sequence, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def _remember(self, sequence: Sequence, piece: Piece) -> None:
        if self._prefix_caching:
            for index in range(piece.start // self._block_size, sequence.computed // self._block_size):
                self.pool.remember(sequence.blocks[index], self._key(sequence, index))

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        while len(keys) <= index:
            start = len(keys) * self._block_size
            keys.append(
                block_key(keys[-1] if keys else b"", sequence.tokens[start : start + self._block_size])
            )
        return keys[index]

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_size)

    @staticmethod
    def _append(sequence: Sequence, token: int | None) -> Finish | None:
        if token is None:
            return "error"
        sequence.tokens.append(token)
        if token in sequence.order.stop_tokens:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.order.limit else None
