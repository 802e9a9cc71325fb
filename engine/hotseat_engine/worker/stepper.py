"""Steps: schedule, run, record. While the device runs one, the host launches the next and reports the last.

A step that is launched before the picks of the one before it are read runs *ahead*, and is *fed* those picks
on the device. It only decodes that step's sequences, and orders wait until no step is in flight.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hotseat_engine.ipc.heartbeat import HeartbeatWriter
from hotseat_engine.ipc.messages import Stepped, Token, Verdict
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.scheduler.sequence import Batch
from hotseat_engine.worker.budget import TokenBudget
from hotseat_engine.worker.devices.faults import is_out_of_memory
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from hotseat_engine.worker.sampling.pipeline import first_picks, plain_picks
from hotseat_engine.worker.sampling.sampler import SampledTokens
from hotseat_engine.worker.speculation.speculator import Speculator


@dataclass(frozen=True)
class PendingStep:
    """A step that is launched and not yet recorded. Each of its pieces has a pick."""

    batch: Batch
    picks: SampledTokens


class Stepper:
    def __init__(
        self,
        setup: WorkerSetup,
        runner: Runner,
        scheduler: Scheduler,
        processors: LogitsProcessors,
        heartbeat: HeartbeatWriter,
        send: Callable[[Stepped], None],
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._processors = processors
        self._heartbeat = heartbeat
        self._send = send
        self._alone = setup.ranks == 1
        self._budget = TokenBudget(setup.max_batch_tokens)
        self._speculator = (
            Speculator(setup.speculation, runner, scheduler, processors) if setup.speculation else None
        )
        self.flight: PendingStep | None = None

    def start(self) -> bool:
        """Runs a step on an idle device, and may leave it in flight. False if there is nothing to run."""
        batch = self._scheduler.schedule(self._budget.tokens)
        self.move_blocks()
        if batch:
            now = time.monotonic()
            for sequence, _ in batch:
                sequence.began = sequence.began or now
            self._run(batch)
        return bool(batch)

    def follow(self, flight: PendingStep) -> None:
        """Lands the step in flight, and launches the next one ahead of that if it can."""
        batch, rows = self._scheduler.schedule_ahead(flight.batch)
        # Tokens are not kept waiting if they are there, nor for a launch without a graph, which is most of a
        # step. A copy of blocks would wait for them anyway.
        slow = self._runner.model.graphs is None or self._scheduler.pool.has_moves
        if not batch or flight.picks.arrived() or slow:
            # If a sequence has ended, its place is worth more than this batch.
            if any(token.finish for token in self.land()) or not batch:
                return
            self.move_blocks()
        self._run(batch, lambda: flight.picks.on_device(rows))

    def land(self) -> list[Token]:
        """Waits for the step in flight, if there is one, and records and reports it."""
        flight, self.flight = self.flight, None
        if flight is None:
            return []
        tokens = self._scheduler.record(flight.batch, flight.picks.read())
        self.report(tokens, [])
        return tokens

    def report(self, tokens: list[Token], verdicts: list[Verdict]) -> None:
        copied = self._runner.model.copied
        self._send(Stepped(tokens, self._scheduler.stats(), copied, verdicts))
        copied.clear()

    def move_blocks(self) -> None:
        if moves := self._scheduler.pool.moves():
            self._heartbeat.beat("resizing")
            self._runner.move(moves)

    def _run(self, batch: Batch, fed: Callable[[], Tensor | None] = lambda: None) -> None:
        chunks = [chunk for _, chunk in batch]
        processors = [self._processors.ready.get(sequence.id) for sequence, _ in batch]
        # Other ranks, a drafter and a guide each need a token on the host before its successor is computed.
        plain = (
            self._alone and not self._speculator and not any(processors) and all(p.sampling for p in chunks)
        )
        # Until the step in flight has landed the pulse is that one's, which names these requests too.
        if self.flight is None:
            self._beat(batch)
        try:
            logits = self._runner.logits(chunks, processors, fed())
            picks = plain_picks(logits, chunks) if plain else first_picks(logits, chunks, processors)
        except Exception as error:
            # Any other error may have poisoned the context, and other ranks are left in a collective.
            if not is_out_of_memory(error) or not self._alone or self._budget.exhausted:
                raise
            self.land()
            self._scheduler.rewind(batch)
            self._budget.note_out_of_memory(sum(len(chunk.tokens) for chunk in chunks))
            return
        self._budget.note_success()
        if isinstance(picks, SampledTokens):
            if self.flight is not None:
                self.land()
                self._beat(batch)
            self.flight = PendingStep(batch, picks)
            return
        tokens = list(map(self._processors.accept, self._scheduler.record(batch, picks)))
        more, verdicts = self._speculator.verify(batch, logits) if self._speculator else ([], [])
        self.report(tokens + more, verdicts)
        # The drafter's own take their room.
        del logits
        if self._speculator:
            self._speculator.propose(batch)

    def _beat(self, batch: Batch) -> None:
        requests = [sequence.id for sequence, _ in batch]
        prefill = sum([len(chunk.tokens) for _, chunk in batch if len(chunk.tokens) - chunk.drafts > 1])
        longest = max([chunk.start + len(chunk.tokens) for _, chunk in batch])
        self._heartbeat.beat("stepping", requests, prefill, longest)
