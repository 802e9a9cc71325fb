"""The loop of a worker whose model generates. Its steps are: schedule, run, record."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import zmq
from llguidance import LLTokenizer
from torch import Tensor

from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import (
    DraftCounts,
    Generate,
    Loaded,
    Pool,
    Resized,
    SamplingParams,
    Stepped,
    StoredAdapter,
    Token,
)
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.scheduler.batch import ScheduledChunk, StepOutput
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.scheduler.sequence import Batch, attach_scores
from hotseat_engine.worker.base_loop import BaseLoop
from hotseat_engine.worker.pacing import attention_span
from hotseat_engine.worker.runner import ForwardPass, Runner
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessors
from hotseat_engine.worker.sampling.pipeline import PendingStep
from hotseat_engine.worker.speculation.speculator import Speculator, verdicts
from hotseat_engine.worker.tower_steps import TowerSteps, tower_terms

_COMPILE_POLL_MILLISECONDS = 2
# An idle worker waits this long before it saves its cache, and looks for messages after this many bytes.
_SAVE_AFTER_MILLISECONDS, _SAVE_BYTES = 20, 2**25


@dataclass(slots=True)
class LaunchedStep:
    """A step whose forward pass has been launched, and that has not been recorded yet."""

    batch: Batch
    # Its prompts' work, as the pacer counts it.
    work: float
    # From when it counts as running, by the monotonic clock.
    began: float
    # This is None if the pass ran out of memory, and again once the sampler has taken it.
    forward: ForwardPass | None


class WorkerLoop(BaseLoop[Runner]):
    """The loop for a model that generates. It owns the scheduler and the logits processors.

    Start at `step`. From there, `scheduler/scheduler.py` chooses the batch, and `runner.py` runs it.
    """

    def __init__(
        self,
        socket: zmq.Socket[Any],
        setup: WorkerSetup,
        runner: Runner,
        heartbeat: HeartbeatWriter,
        vocabulary: LLTokenizer | None,
    ) -> None:
        super().__init__(socket, setup, runner, heartbeat)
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
        self._processors = LogitsProcessors(vocabulary)
        self._speculator = (
            Speculator(setup.speculation, runner, self._scheduler, self._processors)
            if setup.speculation
            else None
        )
        # The step that the last one has launched ahead. Only new requests are taken in while there is one.
        self._ahead: LaunchedStep | None = None
        _run_first_steps(runner, heartbeat)
        self._send(Loaded(runner.footprint, runner.problem, runner.checksum))

    def step(self) -> bool:
        """Takes one step to its end: schedule, run, record. Returns False if there was nothing to run.

        To keep a GPU busy, a step launches the next one's forward pass *ahead*, before its own tokens have
        reached the host. That pass is *fed* those tokens on the device. If a chunk had to wait for an image,
        the next step is the vision tower's.
        """
        # Schedule and launch, unless the last step has done so. A launch only queues work on a GPU.
        if (step := self._ahead) is None:
            self._handle_messages()
            if self._tower and self._step_tower(self._tower):
                return True
            if not (batch := self._schedule()):
                return self._scheduler.features.next_job() is not None
            step = self._launch(batch)
        else:
            self._ahead = None
            self._mark_running(step.batch)

        # Run. The sampler never goes ahead, since masks and penalties need all tokens before this step's.
        if (pending := self._sample(step)) is None:
            self._rewind(step.batch)
            return True
        ahead = self._ahead = self._launch_ahead(step, pending)

        # Record. With speculation, each round of drafts that proves right adds a token to its sequences.
        speculator, tokens = self._speculator, []
        rounds = speculator.verify(step.batch, pending) if speculator else [(step.batch, pending.finish())]
        for batch, output in rounds:
            tokens += self._record(batch, output, ahead.batch if ahead else [])
        self._time(step, ahead)
        self._report(tokens, verdicts(step.batch) if speculator else [])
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

    def _schedule(self) -> Batch:
        """Chooses a step while none is on the device, and gives the device the blocks and adapters for it."""
        self._update_queue()
        batch = self._scheduler.schedule(self._budget.tokens, self._pacer.max_work)
        self._copy_blocks()
        for key, slot in self._scheduler.adapters.take_loads():
            self._heartbeat.beat("resizing")
            self.runner.load_adapter(self._adapters[key], slot)
        return batch

    def _launch(self, batch: Batch) -> LaunchedStep:
        began = time.monotonic()
        self._mark_running(batch)
        return LaunchedStep(batch, self._scheduler.prompt_work(batch), began, self._forward(batch))

    def _launch_ahead(self, step: LaunchedStep, pending: PendingStep) -> LaunchedStep | None:
        """Queues the next step's forward pass behind this step, if it can be chosen and is worth it."""
        # A drafter needs each token on the host. Without graphs a launch takes most of a step, and like any
        # launch after the tokens have arrived, it would only delay them.
        if self._speculator or self.runner.model.graphs is None or pending.arrived():
            return None
        if self._take_requests():
            return None
        self._update_queue()
        max_work = self._pacer.max_work
        batch, rows = self._scheduler.schedule_ahead(step.batch, self._budget.tokens, max_work)
        work = self._scheduler.prompt_work(batch)
        # A pause may have to wait for both steps, so their prompts share the time that one step has.
        if not batch or (work and step.work + work > max_work):
            return None
        began = time.monotonic()
        self._mark_running(step.batch + batch)
        if clones := self._scheduler.pool.take_copies():
            self.runner.copy_blocks(clones)
        forward = self._forward(batch, partial(pending.sampled.on_device, rows) if rows else None)
        # If this step has ended during the launch, the next one has been running for some of that time.
        return LaunchedStep(batch, work, began if pending.arrived() else math.inf, forward)

    def _mark_running(self, batch: Batch) -> None:
        """Puts the batch in the heartbeat, from which the front learns what ran if this worker dies.

        While two steps are on the device, a fault of either may show in a call for the other, so it has both.
        """
        now = time.monotonic()
        for sequence, _ in batch:
            sequence.began = sequence.began or now
        requests = list({sequence.id: None for sequence, _ in batch})
        prefill = sum([len(chunk.tokens) for _, chunk in batch if len(chunk.tokens) - chunk.drafts > 1])
        longest = max([chunk.start + len(chunk.tokens) for _, chunk in batch])
        self._heartbeat.beat("stepping", requests, prefill, longest)

    def _forward(self, batch: Batch, fed: Callable[[], Tensor] | None = None) -> ForwardPass | None:
        """A lack of memory is not dealt with here, since the step before may still have to be recorded."""
        chunks, processors = [chunk for _, chunk in batch], self._processors.of(batch)
        return self._attempt(lambda: self.runner.forward(chunks, processors, fed() if fed else None))

    def _sample(self, step: LaunchedStep) -> PendingStep | None:
        """Launches the sampler, and lets go of the logits. Returns None if the step has run out of memory."""
        forward, step.forward = step.forward, None
        pending = forward and self._attempt(
            lambda: self.runner.sample(forward, self._processors.of(step.batch))
        )
        if pending:
            self._budget.note_success()
        return pending

    def _rewind(self, failed: Batch) -> None:
        self._scheduler.rewind(failed)
        size = sum(len(chunk.tokens) for _, chunk in failed)
        # A step exceeds the budget only for a tile that cannot be split.
        self._budget.note_out_of_memory(size, least=size if size > self._budget.tokens else 1)

    def _time(self, step: LaunchedStep, ahead: LaunchedStep | None) -> None:
        """Tells the pacer what a step took. One that was queued behind it has begun by now."""
        now = time.monotonic()
        self._pacer.note_step(step.work, now - step.began, followed=ahead is not None)
        if ahead:
            ahead.began = min(ahead.began, now)

    def _record(self, batch: Batch, output: StepOutput, launched: Batch) -> list[Token]:
        tokens = self._scheduler.record(batch, output.tokens, launched)
        attach_scores(batch, output, tokens)
        self._processors.accept(tokens)
        return tokens

    def _report(self, tokens: list[Token], draft_verdicts: list[DraftCounts]) -> None:
        self._report_pace()
        copied = self.runner.model.take_copies()
        self._send(Stepped(tokens, self._scheduler.take_stats(), copied, draft_verdicts))

    def _rest(self) -> None:
        self._report([], [])
        self._save_cache()
        if self._processors.compiling:
            self._heartbeat.beat("idle")
            self._socket.poll(_COMPILE_POLL_MILLISECONDS)
        else:
            self._wait_for_message(has_requests=not self._scheduler.idle)

    def _save_cache(self) -> None:
        """Copies the prefix cache to the host while nothing else is to be done, so that a sleep is quick."""
        pool, most = self._scheduler.pool, max(_SAVE_BYTES // self._setup.footprint.block_bytes, 1)
        if not self._scheduler.idle or not pool.host_slots or self._socket.poll(_SAVE_AFTER_MILLISECONDS):
            return
        while not self._socket.poll(0):
            pool.save_ahead(most)
            if not pool.has_transfers:
                return
            self._copy_blocks()
            self._report([], [])

    def _add(self, request: Generate | Pool) -> None:
        assert isinstance(request, Generate)
        if self._processors.add(request):
            self._enqueue(request)

    def _abort(self, request_id: int) -> None:
        self._processors.remove(request_id)
        self._scheduler.remove(request_id)

    def _update_queue(self) -> None:
        """Queues the requests whose grammars have compiled, and promotes the lines that have become due."""
        for request in self._processors.take_compiled():
            self._enqueue(request)
        self._scheduler.queue.promote(time.monotonic())

    def _enqueue(self, request: Generate) -> None:
        if adapter := request.adapter:
            self._adapters[adapter.key] = adapter
        self._scheduler.add(request, adapter.key if adapter else "")

    def _resize(self, grant: int) -> Resized:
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

    def _blocks_in(self, grant: int) -> int:
        blocks = self.runner.footprint.blocks(grant)
        return blocks if self._setup.max_blocks is None else min(blocks, 1 + self._setup.max_blocks)


def _run_first_steps(runner: Runner, heartbeat: HeartbeatWriter) -> None:
    """Runs a prefill and a decode. A fault that any step would meet shows here, and blames no request."""
    heartbeat.enter(Phase.FIRST_STEPS)
    prefill = ScheduledChunk([0, 0], 0, [0], SamplingParams())
    decode = ScheduledChunk([0], 0, [0], SamplingParams(temperature=1.0))
    runner.run([prefill, decode])
    heartbeat.tick()
    runner.run([decode])
