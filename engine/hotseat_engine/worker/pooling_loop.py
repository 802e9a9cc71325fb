"""The loop of a worker whose model pools. Like `loop.py`, it takes steps between the front's messages."""

import math
import time
from typing import Any

import msgspec
import zmq

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import (
    Abort,
    LimitSteps,
    Loaded,
    Pool,
    Pooled,
    Resize,
    SetSleepLevel,
    SleepLevelSet,
    Stats,
    Stepped,
    ToFront,
    ToWorker,
)
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.scheduler.text_queue import TextQueue, TextStep
from hotseat_engine.worker.budget import TokenBudget
from hotseat_engine.worker.devices.faults import is_out_of_memory
from hotseat_engine.worker.pacing import Pacer, attention_span
from hotseat_engine.worker.pooling_runner import PoolingRunner


class PoolingLoop:
    """The main loop of rank 0. It owns the socket to the front, and the queue of texts.

    Start at `step`. From there, `scheduler/text_queue.py` chooses the texts, and `pooling_runner.py` runs
    them. There is no KV, so a pause has nothing to preempt: the loop only takes no step until it wakes.
    """

    def __init__(
        self, socket: zmq.Socket[Any], setup: WorkerSetup, runner: PoolingRunner, heartbeat: HeartbeatWriter
    ) -> None:
        self.runner = runner
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        self._heartbeat = heartbeat
        self._queue = TextQueue(
            layers=len(runner.model.layers),
            max_texts=setup.footprint.max_num_seqs,
            attention_span=attention_span(setup),
        )
        self._budget = TokenBudget(setup.max_batch_tokens)
        self._pacer = Pacer()
        self._alone = setup.ranks == 1
        self._awake = False
        # A fault that any step would meet shows here, and blames no request.
        heartbeat.enter(Phase.FIRST_STEPS)
        runner.run(runner.model.sample([1, min(setup.footprint.max_model_len, 2)]), runner.model.layers)
        self._send(Loaded(runner.footprint, runner.problem, runner.checksum))

    def run(self) -> None:
        while True:
            if not self.step():
                self._report([], Stats())
                self._wait_for_message()

    def step(self) -> bool:
        """Takes one step to its end: schedule, run, record. Returns False if there was nothing to run."""
        self._handle_messages()
        if not self._awake or not self._queue:
            return False
        self._queue.order.promote(time.monotonic())
        step = self._queue.schedule(self._budget.tokens, self._pacer.max_work)
        began = time.monotonic()
        if (rows := self._run(step, began)) is None:
            return True
        results = self._queue.record(step, rows)
        self._pacer.note_step(step.work, time.monotonic() - began)
        computed = step.tokens if results else 0
        self._report(results, Stats(running=len(step.ends), computed=computed, kept_chunk=not results))
        if pace := self._pacer.take_news():
            self._send(pace)
        return True

    def _run(self, step: TextStep, now: float) -> bytes | None:
        """Returns the step's rows, or None if it ran out of memory and a smaller one should be tried."""
        batch = step.pack()
        for job in step.ends:
            job.began = job.began or now
        # From the heartbeat the front learns what ran, if this worker dies.
        requests = [job.request.request_id for job in step.ends]
        # The watchdog allows time by the tokens, and a text that is cut passes only some of the layers.
        tokens = math.ceil(step.tokens * len(step.layers) / len(self.runner.model.layers))
        self._heartbeat.beat("stepping", requests, tokens, max(batch.lengths), list(step.ends.values()))
        try:
            rows = self.runner.run(batch, step.layers)
        except Exception as error:
            # Any other error may have poisoned the CUDA context, and other ranks are left in a collective.
            if not is_out_of_memory(error) or not self._alone or self._budget.exhausted:
                raise
            self._queue.rewind(step)
            self._budget.note_out_of_memory(step.tokens, least=batch.lengths[0])
            return None
        # A cut text starts again after a failure, so its first layers prove nothing.
        if rows:
            self._budget.note_success()
        return rows

    def _handle_messages(self) -> None:
        while self._socket.poll(0):
            match self._decoder.decode(self._socket.recv()):
                case Pool() as request:
                    self._queue.add(request)
                case Abort(request_id):
                    self._queue.remove(request_id)
                case Resize(grant):
                    self._heartbeat.beat("resizing")
                    resized = self.runner.fill(grant)
                    self._awake = resized.grant >= self.runner.footprint.serving
                    self._send(resized)
                case LimitSteps(seconds):
                    self._pacer.limit = seconds
                case SetSleepLevel(level):
                    self._heartbeat.beat("resizing")
                    self._send(SleepLevelSet(self.runner.set_sleep_level(level)))

    def _wait_for_message(self) -> None:
        # With no request, the watchdog expects no beat, so an idle worker costs nothing.
        beat = int(BEAT_SECONDS * 1000) if self._queue else None
        self._heartbeat.beat("idle")
        while not self._socket.poll(beat):
            self._heartbeat.beat("idle")

    def _report(self, results: list[Pooled], stats: Stats) -> None:
        self._send(Stepped([], stats, self.runner.model.take_copies(), [], results))

    def _send(self, message: ToFront) -> None:
        self._socket.send(msgspec.msgpack.encode(message))
