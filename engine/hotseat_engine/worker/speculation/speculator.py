"""Speculative decoding: after a step, keeps the drafts that were right, and makes the next ones.

A draft is right if it is the very token that is picked at its position. Picks are a function of logits,
seed and position, so speculation changes no answer, and a guide never sees a token that is taken back.
"""

from itertools import accumulate

from torch import Tensor

from hotseat_engine.config.speculation import Speculation
from hotseat_engine.ipc.messages import Token, Verdict
from hotseat_engine.scheduler.batch import DraftInput
from hotseat_engine.scheduler.ngram import NgramLookup
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.scheduler.sequence import Batch, Sequence
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from hotseat_engine.worker.sampling.pipeline import pick


class Speculator:
    def __init__(
        self, speculation: Speculation, runner: Runner, scheduler: Scheduler, processors: LogitsProcessors
    ) -> None:
        self._speculation = speculation
        self._runner = runner
        self._scheduler = scheduler
        self._processors = processors

    def verify(self, batch: Batch, logits: Tensor) -> tuple[list[Token], list[Verdict]]:
        """For a batch whose first picks are recorded: the tokens after those, a round for each draft."""
        sampled = [(sequence, chunk) for sequence, chunk in batch if chunk.sampling]
        first_rows = accumulate((chunk.drafts + 1 for _, chunk in sampled), initial=0)
        going = dict(zip(first_rows, sampled, strict=False))
        tokens: list[Token] = []
        while going := {row + 1: each for row, each in going.items() if each[0].confirms(each[1])}:
            # Each is now what a step of one token would be, but for having been computed already.
            round_ = [(sequence, sequence.chunk(1)) for sequence, _ in going.values()]
            processors = [self._processors.ready.get(sequence.id) for sequence, _ in round_]
            picked = pick(logits[list(going)], [chunk for _, chunk in round_], processors)
            tokens += map(self._processors.accept, self._scheduler.record(round_, picked))
        verdicts = [
            Verdict(chunk.drafts, sequence.computed - chunk.start - len(chunk.tokens) + chunk.drafts)
            for sequence, chunk in sampled
            if chunk.drafts
        ]
        return tokens, verdicts

    def propose(self, batch: Batch) -> None:
        """Gives the batch's sequences their drafts for the next step."""
        if self._speculation.method == "ngram":
            for sequence, _ in batch:
                if wanted := self._scheduler.room_for_drafts(sequence):
                    sequence.drafts = self._lookup(sequence).drafts(sequence.tokens, wanted)
            return
        # Those that have finished count too, since their blocks stay in the prefix cache.
        draft_inputs = {
            sequence: DraftInput(
                chunk_index=index,
                tokens=sequence.tokens[chunk.start : sequence.computed + 1],
                start=chunk.start,
                blocks=chunk.blocks,
                sampling=sequence.request.sampling,
                wanted=self._scheduler.room_for_drafts(sequence),
            )
            for index, (sequence, chunk) in enumerate(batch)
            if len(sequence.tokens) > sequence.computed
        }
        for sequence, drafts in zip(
            draft_inputs, self._runner.draft(list(draft_inputs.values())), strict=True
        ):
            sequence.drafts = drafts

    def _lookup(self, sequence: Sequence) -> NgramLookup:
        if sequence.lookup is None:
            sequence.lookup = NgramLookup(
                self._speculation.prompt_lookup_min, self._speculation.prompt_lookup_max
            )
        return sequence.lookup
