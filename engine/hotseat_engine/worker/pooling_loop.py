"""The loop of a worker whose model pools. Like `loop.py`, it takes steps between the front's messages."""

import math
import time
from typing import Any

import zmq

from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import Generate, Loaded, Pool, Pooled, Resized, Stats, Stepped
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.scheduler.text_queue import TextQueue, TextStep
from hotseat_engine.worker.base_loop import BaseLoop
from hotseat_engine.worker.pacing import attention_span
from hotseat_engine.worker.pooling_runner import PoolingRunner


class PoolingLoop(BaseLoop[PoolingRunner]):
    """The loop for a model that pools. It owns the queue of texts.

    Start at `step`. From there, `scheduler/text_queue.py` chooses the texts, and `pooling_runner.py` runs
    them. There is no KV, so a pause has nothing to preempt: the loop only takes no step until it wakes.
    """

    def __init__(
        self, socket: zmq.Socket[Any], setup: WorkerSetup, runner: PoolingRunner, heartbeat: HeartbeatWriter
    ) -> None:
        super().__init__(socket, setup, runner, heartbeat)
        self._queue = TextQueue(
            layers=len(runner.model.layers),
            max_texts=setup.footprint.max_num_seqs,
            attention_span=attention_span(setup),
        )
        self._awake = False
        # A fault that any step would meet shows here, and blames no request.
        heartbeat.enter(Phase.FIRST_STEPS)
        runner.run(runner.model.sample([1, min(setup.footprint.max_model_len, 2)]), runner.model.layers)
        self._send(Loaded(runner.footprint, runner.problem, runner.checksum))

    def step(self) -> bool:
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
        self._report_pace()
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
        rows = self._attempt(lambda: self.runner.run(batch, step.layers))
        if rows is None:
            self._queue.rewind(step)
            self._budget.note_out_of_memory(step.tokens, least=batch.lengths[0])
        elif rows:
            # A cut text starts again after a failure, so its first layers prove nothing.
            self._budget.note_success()
        return rows

    def _rest(self) -> None:
        self._report([], Stats())
        self._wait_for_message(has_requests=bool(self._queue))

    def _add(self, request: Generate | Pool) -> None:
        assert isinstance(request, Pool)
        self._queue.add(request)

    def _abort(self, request_id: int) -> None:
        self._queue.remove(request_id)

    def _resize(self, grant: int) -> Resized:
        resized = self.runner.fill(grant)
        self._awake = resized.grant >= self.runner.footprint.serving
        return resized

    def _report(self, results: list[Pooled], stats: Stats) -> None:
        self._send(Stepped([], stats, self.runner.model.take_copies(), [], results))
