"""Speculative decoding: after a step, keeps the drafts that were right, and proposes the next ones.

A draft is right if it is the very token that is sampled at its position. Sampling is a function of the
logits, the seed and the position, so speculation changes no answer. Drafts are checked one position at a
time, so a logits processor never sees a token that is later taken back.
"""

from collections.abc import Iterator
from typing import Protocol

from hotseat_engine.config.speculation import Speculation
from hotseat_engine.ipc.messages import DraftCounts
from hotseat_engine.scheduler.batch import DraftInput, StepOutput
from hotseat_engine.scheduler.ngram import NgramLookup
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.scheduler.sequence import Batch, Sequence
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from hotseat_engine.worker.sampling.pipeline import PendingStep, first_row_of, sample_rows


class DraftRunner(Protocol):
    def draft(self, draft_inputs: list[DraftInput]) -> list[list[int]]:
        """Runs the draft model on every rank. Returns the draft tokens for each input."""


class Speculator:
    """The two parts that speculation adds to `WorkerLoop.step`: `verify`, and then `propose`.

    It keeps no state, since drafts live in their sequences. They come from `scheduler/ngram.py` or from
    `drafter.py`, and the scheduler adds them to the next step's chunks.
    """

    def __init__(
        self,
        speculation: Speculation,
        runner: DraftRunner,
        scheduler: Scheduler,
        processors: LogitsProcessors,
    ) -> None:
        self._speculation = speculation
        self._runner = runner
        self._scheduler = scheduler
        self._processors = processors

    def verify(self, batch: Batch, pending: PendingStep) -> Iterator[tuple[Batch, StepOutput]]:
        """Yields the step's output in rounds. The caller records each round before it asks for the next.

        The first round is the whole batch, as if it had no drafts. Each later one has the sequences whose
        newest token equals their next draft, since the logits after that draft are already computed.
        """
        yield batch, pending.finish()
        if pending.logits is None:
            return
        sampling = [(sequence, chunk) for sequence, chunk in batch if chunk.sampling]
        # Each sequence that may have more tokens, by the row of logits that its newest token came from.
        by_row = dict(zip(first_row_of([chunk for _, chunk in sampling]), sampling, strict=True))
        while by_row := {
            row + 1: (sequence, chunk)
            for row, (sequence, chunk) in by_row.items()
            if sequence.confirms(chunk)
        }:
            confirmed = [(sequence, sequence.chunk(1)) for sequence, _ in by_row.values()]
            chunks, processors = [chunk for _, chunk in confirmed], self._processors.of(confirmed)
            logits = pending.logits[list(by_row)]
            yield confirmed, sample_rows(logits, chunks, processors, pending.kernels).finish()

    def propose(self, batch: Batch) -> None:
        """Gives the batch's sequences their drafts for the next step."""
        if self._speculation.method == "ngram":
            for sequence, _ in batch:
                if wanted := self._scheduler.room_for_drafts(sequence):
                    sequence.drafts = self._lookup(sequence).drafts(sequence.tokens, wanted)
            return
        # The drafter also runs for sequences that have finished, since their blocks stay in the prefix cache.
        draft_inputs = {
            sequence: DraftInput(
                chunk_index=index,
                tokens=sequence.tokens[chunk.start : sequence.computed + 1],
                start=chunk.start,
                blocks=chunk.blocks,
                sampling=sequence.request.sampling,
                wanted=self._scheduler.room_for_drafts(sequence),
                window=chunk.window,
                long=chunk.long,
                spans=chunk.spans,
                rope_shift=chunk.rope_shift,
            )
            for index, (sequence, chunk) in enumerate(batch)
            if len(sequence.tokens) > sequence.computed
        }
        proposed = self._runner.draft(list(draft_inputs.values()))
        for sequence, drafts in zip(draft_inputs, proposed, strict=True):
            sequence.drafts = drafts

    def _lookup(self, sequence: Sequence) -> NgramLookup:
        if sequence.lookup is None:
            sequence.lookup = NgramLookup(
                self._speculation.prompt_lookup_min, self._speculation.prompt_lookup_max
            )
        return sequence.lookup


def verdicts(batch: Batch) -> list[DraftCounts]:
    """Counts the drafts that each sequence had and those that it accepted, once all rounds are recorded."""
    return [
        DraftCounts(chunk.drafts, sequence.computed - chunk.start - len(chunk.tokens) + chunk.drafts)
        for sequence, chunk in batch
        if chunk.drafts
    ]
