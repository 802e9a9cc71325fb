"""Continuous batching: which tokens of which sequences the next step computes."""

import math
import sys
from collections.abc import Container
from dataclasses import replace

from hotseat_engine.contract import Windows
from hotseat_engine.ipc.messages import Generate, Stats, Token
from hotseat_engine.scheduler.adapter_slots import AdapterSlots
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.scheduler.block_pool import BlockPool
from hotseat_engine.scheduler.encoder_cache import NO_TOWER, EncoderCache, TileJob, TowerTerms
from hotseat_engine.scheduler.fair_queue import FairQueue
from hotseat_engine.scheduler.kv_cache import KVCacheManager
from hotseat_engine.scheduler.preemption import Room, by_claim, place_among, yielding_to
from hotseat_engine.scheduler.prefix_cache import Prefix
from hotseat_engine.scheduler.sequence import Batch, Sequence, spans_of

# Decodes and their drafts fill at most this much of a step, so that prompts always move too.
_DRAFTING_SHARE = 0.75
_LEAST_CHUNK = 8
# In a key's share, a token of output counts as this many of a prompt.
_OUTPUT_WEIGHT = 2


class Scheduler:
    """Owns a worker's sequences, waiting and running, and the pool of their KV blocks.

    They start in the order of `fair_queue.py`, and `preemption.py` says which give way. With one key, that is
    first come, first served, and the newest gives way when KV runs out. Each step calls `schedule` or
    `schedule_ahead`, and then `record`. Read `kv_cache.py` next, for how blocks are found.
    """

    def __init__(
        self,
        *,
        block_size: int,
        max_num_seqs: int,
        prefix_caching: bool = True,
        host_slots: int = 0,
        state_blocks: int = 0,
        windows: Windows | None = None,
        draft_tokens: int = 0,
        adapter_slots: int = 0,
        attention_span: float = math.inf,
        rope_switch: int = 0,
        tower: TowerTerms = NO_TOWER,
    ) -> None:
        """A token that has `attention_span` tokens before it takes twice the work of a prompt's first."""
        self.pool = BlockPool(host_slots)
        self.adapters = AdapterSlots(adapter_slots)
        self.features = EncoderCache(tower)
        self._whole_tiles = tower.whole_tiles
        self._cache = KVCacheManager(
            self.pool, block_size, state_blocks, windows, prefix_caching=prefix_caching
        )
        self._has_windows = windows is not None
        self._max_num_seqs = max_num_seqs
        self._draft_tokens = draft_tokens
        self._attention_span = attention_span
        # With LongRoPE, a sequence is short up to this many tokens. These have just outgrown that.
        self._longest_short = rope_switch or sys.maxsize
        self._outgrown: list[Sequence] = []
        self._sequences: dict[int, Sequence] = {}
        self.queue: FairQueue[Sequence] = FairQueue()
        self._running: list[Sequence] = []
        self._preemptions = self._computed = 0
        self._kept_chunk = False
        # Whether the sequences ahead of an isolated one get the next step.
        self._others_are_next = True
        # From `schedule_ahead` until `record`, the step on the device. Its sequences are past their chunks.
        self._in_flight: Batch = []

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, request: Generate, adapter: str = "") -> None:
        """Queues a request. `adapter` is the digest of its LoRA adapter's content, if it has one."""
        sequence = self._sequences[request.request_id] = Sequence(
            request.request_id, request, list(request.tokens), adapter, spans=spans_of(request)
        )
        sequence.long = len(sequence.tokens) > self._longest_short
        self.queue.add(sequence, request.standing)

    def remove(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence)
            self._cache.release(sequence)

    def resize(self, blocks: int) -> None:
        """Sets the number of blocks. A shrink preempts only the sequences that the rest cannot hold."""
        self._slide_windows()
        if self.pool.used > blocks - 1 > 0:
            self._sort_by_claim()
        while self.pool.used > max(blocks - 1, 0):
            self._preempt(self._running[-1])
        if places := self.pool.resize(blocks):
            for sequence in self._running:
                sequence.move_blocks(places)

    def schedule(self, max_tokens: int, max_work: float = math.inf) -> Batch:
        """Chooses a step of at most `max_tokens`: the running sequences first, and then waiting ones.

        Its prompts' chunks take about `max_work` at most, as `prompt_work` counts it. A chunk that lacks the
        features of an image keeps its share of the step, but is left out until the tower has made them.
        """
        self.features.clear_jobs()
        self._restart_outgrown()
        self._make_room()
        return self._choose(max_tokens, max_work)

    def schedule_ahead(
        self, before: Batch, max_tokens: int, max_work: float = math.inf
    ) -> tuple[Batch, list[int]]:
        """Chooses the step after `before`, whose tokens are not known yet. It preempts nobody.

        The batch begins with the decodes of those tokens. With it comes, for each of these, the place of its
        token among those that `before` samples. The batch is empty if the step has to wait for `before` to be
        recorded. It need not be run, since `schedule` may always choose anew.
        """
        if self.features.next_job() or any(self._must_end_first(*entry) for entry in before):
            return [], []
        self._slide_windows()
        self._advance(before)
        self._in_flight = before
        sampling = [sequence for sequence, chunk in before if chunk.sampling]
        rows = {sequence: row for row, sequence in enumerate(sampling) if sequence.may_go_on}
        # While the step is chosen, a 0 stands in for each token that the device will put in its place.
        for sequence in rows:
            sequence.tokens.append(0)
        batch = self._choose(max_tokens, max_work) if self._has_room_ahead(before, rows) else []
        for sequence in rows:
            sequence.tokens.pop()
        # The host waits while blocks, adapters, image features or a prompt's scores are copied, and so would
        # delay the tokens before.
        has_copies = self.pool.has_transfers or self.adapters.has_loads
        if has_copies or any(chunk.spans or chunk.targets for _, chunk in batch):
            return [], []
        batch.sort(key=lambda entry: rows.get(entry[0], len(sampling)))
        return batch, [rows[sequence] for sequence, _ in batch if sequence in rows]

    def prompt_work(self, batch: Batch) -> float:
        """Returns the work of the batch's prompt chunks. Its unit is one token at a prompt's start."""
        return sum([self._work_of(chunk) for _, chunk in batch if len(chunk.tokens) - chunk.drafts > 1])

    def record(self, batch: Batch, sampled: list[int | None], launched: Batch | None = None) -> list[Token]:
        """Advances each sequence past its chunk, but for the drafts, and appends its token if it sampled.

        `launched` is the next step, if that is on the device already. Its sequences keep their blocks for
        it, even if they end here.
        """
        if not self._in_flight:
            self._advance(batch)
        self._in_flight, results = [], []
        for (sequence, chunk), token in zip(
            [each for each in batch if each[1].sampling], sampled, strict=True
        ):
            if sequence.finished:
                continue
            if token is not None:
                self._cache.cache_computed(sequence, chunk.start)
            finish = sequence.append(token)
            self.queue.charge(sequence, _OUTPUT_WEIGHT)
            results.append(Token(sequence.id, token, finish, sequence.cached_tokens or 0, sequence.began))
            if finish:
                self._end(sequence)
                if not any(sequence is other for other, _ in launched or ()):
                    self._cache.release(sequence)
            elif len(sequence.tokens) > self._longest_short and not sequence.long:
                self._outgrown.append(sequence)
        return results

    def record_layer(self, job: TileJob) -> bool:
        """Advances a tile past a layer of the tower, and returns whether that was the last.

        A pause keeps that work. But it pays for a turn only if the KV before the tile is kept too, or else
        turn after turn could end at the same tile.
        """
        if job.sequence is self._running[0] and job.tile.stop > job.sequence.most_computed:
            self._kept_chunk = self._cache.fits_on_host(job.sequence)
        return self.features.record(job.layer)

    def rewind(self, failed: Batch) -> None:
        """Readies a batch whose step has failed to be scheduled again."""
        for sequence, _ in failed:
            self._cache.rewind(sequence)

    def room_for_drafts(self, sequence: Sequence) -> int:
        """Returns how many drafts fit. Each needs room for its KV, and for one more token in the limit."""
        if sequence.finished or len(sequence.tokens) > sequence.computed + 1:
            return 0
        longest = min(self._cache.capacity(sequence), sequence.request.limit - 1)
        if not sequence.long:
            longest = min(longest, self._longest_short)
        return max(min(self._draft_tokens, longest - len(sequence.tokens)), 0)

    def take_stats(self) -> Stats:
        """Returns the gauges, and the counts since the last call."""
        stats = Stats(
            len(self._running), self.pool.usage, self._preemptions, self._computed, self._kept_chunk
        )
        self._preemptions, self._computed, self._kept_chunk = 0, 0, False
        return stats

    def _choose(self, max_tokens: int, max_work: float) -> Batch:
        """Fills a step, once the running sequences have the blocks that they need."""
        if self.queue.contended:
            self._admit_contended(min(max_tokens, max_work))
        batch: Batch = []
        running, budget, work, turn = self._running, max_tokens, max_work, 0
        has_prompts = False
        # A sequence that is admitted before its time would miss the prefix that those ahead of it compute.
        while budget and (turn < len(running) or (work > 0 and self._admit())):
            sequence, turn = running[turn], turn + 1
            if len(sequence.tokens) < sequence.request.isolate_until:
                # A sequence that is suspected of killing workers runs alone, in turn with the others.
                if self._in_flight:
                    return []
                self._others_are_next = not (batch and self._others_are_next)
                if not self._others_are_next:
                    return batch
                return self._alone(sequence, self._chunk_size(sequence, max_tokens, max_work)) or batch
            if len(sequence.tokens) == sequence.computed + 1:
                chunk = self._with_drafts(sequence, budget, max_tokens)
            elif work > 0 and sequence.uncomputed:
                # Each of the later sequences may be decoding, and so is left a token.
                share = max(budget - (len(running) - turn), 1)
                size = self._chunk_size(sequence, share, work, may_overrun=not has_prompts)
                # Only a tile that cannot be split is larger than its share, and it gets a step of its own.
                if size > share and (alone := self._alone(sequence, size)):
                    return alone
                if not 0 < size <= share:
                    work = 0
                    continue
                chunk, has_prompts = self._with_drafts(sequence, size, max_tokens), True
                stopped_at_tile = self._whole_tiles and sequence.spans and not chunk.sampling
                work = 0 if stopped_at_tile else work - self._work_of(chunk)
            else:
                continue
            if not chunk.spans or self.features.require(sequence, chunk.spans):
                batch.append((sequence, chunk))
            budget -= len(chunk.tokens)
        return batch

    def _advance(self, batch: Batch) -> None:
        """Does the part of `record` that needs no token, which it may as soon as the step is launched."""
        for sequence, chunk in batch:
            count = len(chunk.tokens) - chunk.drafts
            self._computed += count
            sequence.computed += count
            if sequence.finished:
                # This step ran ahead, and the step before it has ended the sequence.
                self._cache.release(sequence)
                continue
            if sequence.pinned:
                self.features.release(sequence)
            if sequence.computed > sequence.most_computed:
                sequence.most_computed = sequence.computed
                # A pause saves the oldest sequence first.
                if not chunk.sampling and sequence is self._running[0]:
                    self._kept_chunk = self._cache.fits_on_host(sequence)
            if not chunk.sampling:
                self._cache.cache_computed(sequence, chunk.start)

    def _must_end_first(self, sequence: Sequence, chunk: ScheduledChunk) -> bool:
        """Whether no step may follow this chunk yet: its request is a suspect, or is about to start over."""
        length = len(sequence.tokens)
        return length < sequence.request.isolate_until or (
            length == self._longest_short and bool(chunk.sampling)
        )

    def _has_room_ahead(self, before: Batch, fed: Container[Sequence]) -> bool:
        """Gives the running sequences their blocks. Returns False if any has to give way to another."""
        for sequence, chunk in before:
            # The windows of a chunk that samples have yet to be cached.
            if not chunk.sampling:
                self._cache.slide(sequence)
        for sequence in self._running:
            if not (
                self._cache.grow(sequence, len(sequence.tokens))
                if sequence in fed
                else self._cache.reserve(sequence)
            ):
                return False
        first = self.queue.first()
        return not (first and self._victims_for(first) and not self._prefix_to_start(first))

    def _next_admission(self) -> tuple[Sequence, Prefix] | None:
        """Returns the next waiting sequence and its cached prefix, or None if it cannot start now."""
        if len(self._running) >= self._max_num_seqs or (sequence := self.queue.first()) is None:
            return None
        if not self.adapters.has_room_for(sequence.adapter):
            # Only the base model, which pins no slot, may pass. So busy adapters cannot starve another.
            sequence = next((each for each in self.queue.waiting() if not each.adapter), sequence)
        prefix = self._prefix_to_start(sequence)
        return None if prefix is None else (sequence, prefix)

    def _prefix_to_start(self, sequence: Sequence) -> Prefix | None:
        """Returns a waiting sequence's cached prefix, or None if it cannot start now."""
        has_slots = len(self._running) < self._max_num_seqs and self.adapters.has_room_for(sequence.adapter)
        if not has_slots or not self.pool.size or self._cache.awaits(sequence, self._running):
            return None
        # The last chunk of a prompt is cached only once its token has proved to be a number.
        last_chunks = [entry for entry in self._in_flight if entry[1].sampling and len(entry[1].tokens) > 1]
        if any(self._cache.would_share(sequence, other, chunk.start) for other, chunk in last_chunks):
            return None
        return self._cache.admissible_prefix(sequence)

    def _admit(self) -> bool:
        if admission := self._next_admission():
            self._start(*admission, len(self._running))
        return admission is not None

    def _admit_contended(self, tokens: float) -> None:
        """Starts the sequences that will get some of a step's `tokens`, if need be in the place of others."""
        running, places = self._running, self.queue.places
        while sequence := self.queue.first():
            ahead = running[: place_among(sequence, running, places)]
            if sum([each.uncomputed - 1 for each in ahead]) >= tokens:
                return
            if (prefix := self._prefix_to_start(sequence) or self._make_way(sequence)) is None:
                return
            self._start(sequence, prefix, place_among(sequence, running, places))

    def _make_way(self, sequence: Sequence) -> Prefix | None:
        """Preempts as few as it takes for a sequence to start, and returns its prefix. None if it cannot."""
        for victim in () if self._in_flight else self._victims_for(sequence):
            self._preemptions += 1
            self._preempt(victim)
            if prefix := self._prefix_to_start(sequence):
                return prefix
        return None

    def _victims_for(self, sequence: Sequence) -> list[Sequence]:
        """Returns those that may be preempted for a waiting sequence, or none if that would not be enough."""
        running = self._running
        if not running or not self.queue.contended or self._cache.awaits(sequence, running):
            return []
        blocks = self._cache.new_blocks(sequence)
        victims = yielding_to(sequence, blocks, running, self.queue.places, self._room)
        if sum([victim.held for victim in victims]) + self.pool.available < blocks:
            return []
        if self.adapters.has_room_for(sequence.adapter):
            return victims
        # All users of one adapter have to go.
        kept = {"", *(each.adapter for each in set(running).difference(victims))}
        adapter = next((victim.adapter for victim in victims if victim.adapter not in kept), None)
        return sorted(victims, key=lambda victim: victim.adapter != adapter) if adapter else []

    @property
    def _room(self) -> Room:
        return Room(self._max_num_seqs, self.pool.size)

    def _start(self, sequence: Sequence, prefix: Prefix, place: int) -> None:
        self.queue.start(sequence)
        self._cache.admit(sequence, prefix)
        self._cache.reserve(sequence)
        sequence.slot, sequence.started_at = self.adapters.acquire(sequence.adapter), len(sequence.tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.queue.charge(sequence, sequence.uncomputed)
        self._running.insert(place, sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self._sequences[sequence.id]
        if not self.queue.places[sequence].waits:
            self._stop(sequence)
        self.queue.remove(sequence)
        if sequence.pinned:
            self.features.release(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.adapters.release(sequence.adapter)

    def _restart_outgrown(self) -> None:
        """Starts over the sequences that have become long, since LongRoPE then changes all their KV."""
        while self._outgrown:
            if not (sequence := self._outgrown.pop()).finished:
                if not self.queue.places[sequence].waits:
                    self._stop(sequence)
                    self.queue.requeue(sequence)
                self._cache.release(sequence)
                sequence.long, sequence.keys = True, []
                sequence.computed = sequence.most_computed = 0

    def _slide_windows(self) -> None:
        """This waits until the next step is chosen, since a drafter goes over the last one's tokens again."""
        for sequence in self._running if self._has_windows else ():
            self._cache.slide(sequence)

    def _make_room(self) -> None:
        """Gives the running sequences the blocks that they need, by their claims, and preempts the rest."""
        self._slide_windows()
        if all(map(self._cache.reserve, self._running)):
            return
        self._sort_by_claim()
        for sequence in self._running:
            while not self._cache.reserve(sequence):
                self._preemptions += 1
                self._preempt(last := self._running[-1])
                if last is sequence:
                    break

    def _work_of(self, chunk: ScheduledChunk) -> float:
        return len(chunk.tokens) * (1 + chunk.start / self._attention_span)

    def _alone(self, sequence: Sequence, size: int) -> Batch:
        """Returns a step of this sequence alone, which is empty if its chunk has to wait for the tower."""
        chunk = sequence.chunk(size)
        return [(sequence, chunk)] if self.features.require(sequence, chunk.spans) else []

    def _chunk_size(self, sequence: Sequence, budget: int, work: float, *, may_overrun: bool = True) -> int:
        """Returns how many of the prompt's tokens this work pays for, within the budget and its blocks.

        A step has room for a few whatever the work, or prompts would stand still beside many decodes.
        A chunk ends before a tile that it would split and must not. If it begins in that tile, it is the
        whole rest of it whatever the limits, or is empty without `may_overrun`.
        """
        tokens = max(work / (1 + sequence.computed / self._attention_span), _LEAST_CHUNK, len(self._running))
        start = sequence.computed
        stop = start + self._cache.fit_chunk(sequence, math.ceil(min(tokens, budget)))
        for span in sequence.spans_in(stop, stop) if self._whole_tiles else ():
            stop = span.stop if span.start <= start and may_overrun else max(span.start, start)
        return stop - start

    def _with_drafts(self, sequence: Sequence, budget: int, max_tokens: int) -> ScheduledChunk:
        """Returns the sequence's chunk, with as many of its drafts as spare blocks and budget allow."""
        chunk = sequence.chunk(budget)
        if not self._draft_tokens or not chunk.sampling:
            return chunk
        # KV is needed for these drafts, for the token after them, and for the drafter's next drafts.
        length = len(sequence.tokens) + len(sequence.drafts) + 1 + self._draft_tokens
        self._cache.grow(sequence, min(length, sequence.request.limit))
        share = int(_DRAFTING_SHARE * max_tokens) // len(self._running) - 1
        count = min(self.room_for_drafts(sequence), share, budget - len(chunk.tokens))
        drafts = sequence.drafts[: max(count, 0)]
        return replace(chunk, tokens=chunk.tokens + drafts, drafts=len(drafts))

    def _sort_by_claim(self) -> None:
        self._running[:] = by_claim(self._running, self.queue.places, self._room)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._cache.preempt(sequence)
        self.features.clear_jobs()
        self.queue.requeue(sequence)
