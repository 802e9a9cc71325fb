"""The worker's loop. It handles the front's messages, and between them takes steps: schedule, run, record."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq
from llguidance import LLTokenizer
from torch import Tensor

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import (
    Abort,
    DraftCounts,
    Generate,
    LimitSteps,
    Loaded,
    Resize,
    Resized,
    SamplingParams,
    SetSleepLevel,
    SleepLevelSet,
    Stepped,
    StoredAdapter,
    ToFront,
    Token,
    ToWorker,
)
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.scheduler.batch import ScheduledChunk, StepOutput
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.scheduler.sequence import Batch, attach_scores
from hotseat_engine.worker.budget import TokenBudget
from hotseat_engine.worker.devices.faults import is_out_of_memory
from hotseat_engine.worker.pacing import Pacer, attention_span
from hotseat_engine.worker.runner import Runner
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from hotseat_engine.worker.sampling.pipeline import PendingStep
from hotseat_engine.worker.speculation.speculator import Speculator, verdicts
from hotseat_engine.worker.tower_steps import TowerSteps, tower_terms

_COMPILE_POLL_MILLISECONDS = 2
# An idle worker waits this long before it saves its cache, and looks for messages after this many bytes.
_SAVE_AFTER_MILLISECONDS, _SAVE_BYTES = 20, 2**25


@dataclass(slots=True)
class ScheduledStep:
    """A step that has been scheduled, and has not been recorded yet."""

    batch: Batch
    # For a step that runs ahead, this returns its input tokens, which the step before left on the device.
    fed: Callable[[], Tensor] | None = None
    # The result of an early launch, or the lack of memory that stopped it. Either is dealt with in this
    # step's own turn. None if it has not been launched yet.
    launched: PendingStep | OutOfMemory | None = None


class WorkerLoop:
    """The main loop of rank 0. It owns the socket to the front, the scheduler and the logits processors.

    Start at `step`. From there, `scheduler/scheduler.py` chooses the batch, and `runner.py` runs it.
    A pause or a wake arrives as a `Resize` message, which `_resize` handles.
    """

    def __init__(
        self,
        socket: zmq.Socket[Any],
        setup: WorkerSetup,
        runner: Runner,
        heartbeat: HeartbeatWriter,
        vocabulary: LLTokenizer | None,
    ) -> None:
        self.runner = runner
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        self._setup = setup
        self._heartbeat = heartbeat
        self._scheduler = Scheduler(
            block_size=setup.footprint.block_size,
            max_num_seqs=setup.footprint.max_num_seqs,
            prefix_caching=setup.prefix_caching,
            host_slots=runner.footprint.host_kv // setup.footprint.block_bytes,
            state_blocks=runner.model.decoder.plan.state_blocks,
            windows=setup.footprint.windows,
            draft_tokens=setup.speculation.num_speculative_tokens if setup.speculation else 0,
            attention_span=attention_span(setup),
            rope_switch=setup.spec.rope_switch,
            adapter_slots=setup.slots.count,
            tower=tower_terms(setup.spec, prefix_caching=setup.prefix_caching),
        )
        self._tower = TowerSteps(runner, self._scheduler, heartbeat) if setup.spec.tower else None
        # Every adapter that a request has named, by its key.
        self._adapters: dict[str, StoredAdapter] = {}
        self._budget = TokenBudget(setup.max_batch_tokens)
        self._pacer = Pacer()
        self._processors = LogitsProcessors(vocabulary)
        self._speculator = (
            Speculator(setup.speculation, runner, self._scheduler, self._processors)
            if setup.speculation
            else None
        )
        self._alone = setup.ranks == 1
        # The step that the last one has scheduled ahead. Messages wait for as long as there is one.
        self._ahead: ScheduledStep | None = None
        _run_first_steps(runner, heartbeat)
        self._send(Loaded(runner.footprint, runner.problem, runner.checksum))

    def run(self) -> None:
        while True:
            if not self.step():
                self._report([], [])
                self._save_cache()
                self._wait_for_work()

    def step(self) -> bool:
        """Takes one step to its end: schedule, run, record. Returns False if there was nothing to run.

        To keep the device busy, a step schedules the next one *ahead*, before its own tokens have reached
        the host. That step decodes the same sequences, and is *fed* those tokens on the device. If a
        chunk had to wait for an image, the next step is the vision tower's.
        """
        # Schedule, unless the last step has done so.
        step, self._ahead = self._ahead, None
        if step is None:
            self._handle_messages()
            if self._tower and self._step_tower(self._tower):
                return True
            step = ScheduledStep(self._scheduler.schedule(self._budget.tokens, self._pacer.max_work))
        self._copy_blocks()
        self._load_adapters()
        if not step.batch:
            return self._scheduler.features.next_job() is not None

        # Run. A launch only queues work on a GPU.
        began = time.monotonic()
        self._mark_begun(step, began)
        pending = step.launched or self._launch(step)
        if isinstance(pending, OutOfMemory):
            self._scheduler.rewind(step.batch)
            size = sum(len(chunk.tokens) for _, chunk in step.batch)
            # A step exceeds the budget only for a tile that cannot be split.
            self._budget.note_out_of_memory(size, least=size if size > self._budget.tokens else 1)
            return True

        # Run ahead: queue the next step behind this one.
        ahead = self._schedule_ahead(step, pending)
        if ahead and self._should_overlap(pending):
            ahead.launched = self._launch(ahead)

        # Record. With speculation, each round of drafts that proves right adds a token to its sequences.
        speculator, tokens = self._speculator, []
        rounds = speculator.verify(step.batch, pending) if speculator else [(step.batch, pending.finish())]
        for batch, output in rounds:
            tokens += self._record(batch, output, ahead.batch if ahead and ahead.launched else [])
        self._pacer.note_step(self._scheduler.prompt_work(step.batch), time.monotonic() - began)
        self._report(tokens, verdicts(step.batch) if speculator else [])

        # Prepare the next step. If a sequence has ended, schedule anew, so that its place is filled at once.
        if ahead and (ahead.launched or not any(token.finish for token in tokens)):
            self._ahead = ahead
        if speculator:
            # Free the target's logits before the drafter allocates its own.
            del pending
            speculator.propose(step.batch)
        return True

    def _step_tower(self, tower: TowerSteps) -> bool:
        began = time.monotonic()
        if stepped := tower.step(self._pacer.limit):
            self._pacer.note_tower_step(time.monotonic() - began)
            self._report([], [])
        return stepped

    def _mark_begun(self, step: ScheduledStep, now: float) -> None:
        """Puts the step in the heartbeat, from which the front learns what ran if this worker dies.

        A step that is launched early needs no beat until now, since the one before it has all its requests.
        """
        batch = step.batch
        if step.fed is None:
            for sequence, _ in batch:
                sequence.began = sequence.began or now
        prefill = sum([len(chunk.tokens) for _, chunk in batch if len(chunk.tokens) - chunk.drafts > 1])
        longest = max([chunk.start + len(chunk.tokens) for _, chunk in batch])
        self._heartbeat.beat("stepping", [sequence.id for sequence, _ in batch], prefill, longest)

    def _launch(self, step: ScheduledStep) -> PendingStep | OutOfMemory:
        """A lack of memory is returned, not raised, because the step before may still have to be recorded."""
        chunks = [chunk for _, chunk in step.batch]
        try:
            fed = step.fed() if step.fed else None
            pending = self.runner.launch(chunks, self._processors.of(step.batch), fed)
        except Exception as error:
            # Any other error may have poisoned the CUDA context, and other ranks are left in a collective.
            if not is_out_of_memory(error) or not self._alone or self._budget.exhausted:
                raise
            # The error itself would keep the step's tensors alive, through its traceback.
            return OutOfMemory(str(error))
        self._budget.note_success()
        return pending

    def _schedule_ahead(self, step: ScheduledStep, pending: PendingStep) -> ScheduledStep | None:
        """Returns the next step, if it can be chosen and run without this step's tokens on the host."""
        # Other ranks, a drafter and logits processors all need each token on the host.
        if not self._alone or self._speculator or not (sampled := pending.to_feed(len(step.batch))):
            return None
        # A message, or a request whose grammar is about to be ready, may change the next batch.
        if self._socket.poll(0) or self._processors.compiling:
            return None
        batch, rows = self._scheduler.schedule_ahead(step.batch)
        return ScheduledStep(batch, lambda: sampled.on_device(rows)) if batch else None

    def _should_overlap(self, pending: PendingStep) -> bool:
        """Whether to launch the next step before waiting for this one's tokens.

        That would only delay tokens that have arrived. Without CUDA graphs, a launch takes most of a step.
        And a copy of blocks, which has to come first, waits for the device anyway.
        """
        slow_launch = self.runner.model.graphs is None or self._scheduler.pool.has_copies
        return not slow_launch and not pending.arrived()

    def _record(self, batch: Batch, output: StepOutput, launched: Batch) -> list[Token]:
        tokens = self._scheduler.record(batch, output.tokens, launched)
        attach_scores(batch, output, tokens)
        self._processors.accept(tokens)
        return tokens

    def _report(self, tokens: list[Token], draft_verdicts: list[DraftCounts]) -> None:
        if pace := self._pacer.take_news():
            self._send(pace)
        copied = self.runner.model.take_copies()
        self._send(Stepped(tokens, self._scheduler.take_stats(), copied, draft_verdicts))

    def _save_cache(self) -> None:
        """Copies the prefix cache to the host while nothing else is to be done, so that a sleep is quick."""
        pool, most = self._scheduler.pool, max(_SAVE_BYTES // self._setup.footprint.block_bytes, 1)
        if not self._scheduler.idle or not pool.host_slots or self._socket.poll(_SAVE_AFTER_MILLISECONDS):
            return
        while not self._socket.poll(0):
            pool.save_ahead(most)
            if not pool.has_copies:
                return
            self._copy_blocks()
            self._report([], [])

    def _wait_for_work(self) -> None:
        """Returns when a message has come, or when a grammar may have finished compiling."""
        compiling = bool(self._processors.compiling)
        # With no request, the watchdog expects no beat, so an idle worker costs nothing.
        beat = None if self._scheduler.idle else int(BEAT_SECONDS * 1000)
        while True:
            self._heartbeat.beat("idle")
            if self._socket.poll(_COMPILE_POLL_MILLISECONDS if compiling else beat) or compiling:
                return

    def _handle_messages(self) -> None:
        """Handles all that the front has sent. No step is on the device now."""
        while self._socket.poll(0):
            match self._decoder.decode(self._socket.recv()):
                case Generate() as request:
                    if self._processors.add(request):
                        self._add(request)
                case Abort(request_id):
                    self._processors.remove(request_id)
                    self._scheduler.remove(request_id)
                case Resize(grant):
                    self._heartbeat.beat("resizing")
                    self._send(self._resize(grant))
                case LimitSteps(seconds):
                    self._pacer.limit = seconds
                case SetSleepLevel(level):
                    self._heartbeat.beat("resizing")
                    self._send(SleepLevelSet(self.runner.set_sleep_level(level)))
        for request in self._processors.take_compiled():
            self._add(request)
        self._scheduler.queue.promote(time.monotonic())

    def _add(self, request: Generate) -> None:
        if adapter := request.adapter:
            self._adapters[adapter.key] = adapter
        self._scheduler.add(request, adapter.key if adapter else "")

    def _resize(self, grant: int) -> Resized:
        """Fits the worker to a new grant. A pause and a wake are both a resize."""
        # The scheduler lets go of blocks before they are unmapped, and learns of them after they are mapped.
        self._scheduler.resize(min(self._blocks_in(grant), self._scheduler.pool.size))
        self._copy_blocks()
        resized = self.runner.fill(grant)
        self._scheduler.resize(self._blocks_in(resized.grant))
        if resized.grant < self.runner.footprint.dozing:
            self._scheduler.adapters.clear()
        return resized

    def _copy_blocks(self) -> None:
        """Makes the copies of KV blocks that the scheduler's latest decisions count on."""
        if copies := self._scheduler.pool.take_copies():
            self._heartbeat.beat("resizing")
            self.runner.copy_blocks(copies)

    def _load_adapters(self) -> None:
        """Fills the slots that the scheduler has just given to other adapters."""
        for key, slot in self._scheduler.adapters.take_loads():
            self._heartbeat.beat("resizing")
            self.runner.load_adapter(self._adapters[key], slot)

    def _blocks_in(self, grant: int) -> int:
        blocks = self.runner.footprint.blocks(grant)
        return blocks if self._setup.max_blocks is None else min(blocks, 1 + self._setup.max_blocks)

    def _send(self, message: ToFront) -> None:
        self._socket.send(msgspec.msgpack.encode(message))


def _run_first_steps(runner: Runner, heartbeat: HeartbeatWriter) -> None:
    """Runs a prefill and a decode. A fault that any step would meet shows here, and blames no request."""
    heartbeat.enter(Phase.FIRST_STEPS)
    prefill = ScheduledChunk([0, 0], 0, [0], SamplingParams())
    decode = ScheduledChunk([0], 0, [0], SamplingParams(temperature=1.0))
    runner.run([prefill, decode])
    heartbeat.tick()
    runner.run([decode])
