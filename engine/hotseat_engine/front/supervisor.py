"""Keeps a worker inside the grant: starts it, resizes it, stops it, and restarts it when it dies."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from hotseat_engine.contract import Problem, State, format_size
from hotseat_engine.core.messages import Failing, Load, Loaded, Resize, Resized, Stats, Stepped
from hotseat_engine.core.setup import Setup
from hotseat_engine.front.journal import Journal
from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.process import WorkerProcess

log = logging.getLogger(__name__)

# Deaths in a row, with no token between them, before the replica says `Failed`.
_DEATHS = 3
_LONGEST_BACKOFF_SECONDS = 300
_OUT_OF_MEMORY_RETRY_SECONDS = 1.0


class Supervisor:
    def __init__(
        self,
        setup: Setup,
        journal: Journal,
        metrics: Metrics,
        *,
        inherited: list[int],
        step_timeout: float,
        changed: Callable[[], None],
    ) -> None:
        self.footprint = setup.footprint
        self.loaded = False
        # Why no worker stays up.
        self.failure: Problem | None = None
        self.wants_load = True
        self.serving = False
        self.wake_seconds = 0.0
        self._setup = setup
        self._journal = journal
        self._metrics = metrics
        self._inherited = inherited
        self._step_timeout = step_timeout
        self._changed = changed
        self._grant = 0
        self._due = asyncio.Event()
        self._deaths = 0
        self._woken = 0.0
        self._worker: WorkerProcess | None = None
        # The grant that the worker fills, and one that it has been told to fill.
        self._filled = 0
        self._filling: int | None = None
        self._loading = False
        self._deadline: asyncio.TimerHandle | None = None
        self._fallback: Problem | None = None
        self._out_of_memory: Problem | None = None
        self._may_grow = True

    @property
    def held(self) -> int:
        return self.footprint.used(max(self._filled, self._filling or 0))

    @property
    def state(self) -> State:
        if self.failure:
            return State.FAILED
        if self._filled:
            return self.footprint.state(self._filled)
        if self.held:
            return State.LOADING
        return State.STOPPED if self.loaded else State.PENDING

    @property
    def problem(self) -> Problem | None:
        return self.failure or self._out_of_memory or self._fallback

    def follow(self, grant: int) -> None:
        """Moves toward `grant`. Called whenever the grant or the demand has changed."""
        if self._grant < self.footprint.minimum <= grant:
            self._woken = time.monotonic()
        self._grant = grant
        worker = self._worker
        if worker is None:
            self._due.set()
        elif grant < (self.footprint.minimum if self._loading else self.footprint.overhead):
            worker.kill(None)
        elif self._filling is None and (grant < self._filled or (grant > self._filled and self._may_grow)):
            self._resize(worker, grant)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if (self.wants_load or self._journal.entries) and self._grant >= self.footprint.minimum:
                fault = await self._run_worker()
                if fault:
                    await self._recover_from(fault)
                self._changed()

    async def _run_worker(self) -> Problem | None:
        self._loading, self._filling = True, self.footprint.minimum
        self._woken = time.monotonic()
        try:
            async with WorkerProcess.running(self._inherited) as worker, asyncio.TaskGroup() as tasks:
                self._worker = worker
                worker.send(Load(replace(self._setup, footprint=self.footprint, image_written=self.loaded)))
                listening = tasks.create_task(self._listen(worker))
                self._changed()
                fault = await worker.ended()
                listening.cancel()
                return fault
        except OSError as error:
            return Problem("WorkerFailed", f"could not start a worker: {error}", transient=True)
        finally:
            self._journal.connect(None)
            self._cancel_deadline()
            self._worker, self._filled, self._filling, self.serving = None, 0, None, False
            self._metrics.stepped(Stats())

    async def _recover_from(self, fault: Problem) -> None:
        log.error("%s: %s", fault.reason, fault.message)
        self._metrics.deaths.inc()
        self._deaths += 1
        if self._deaths < _DEATHS and fault.transient:
            self.wants_load |= self._grant >= self.footprint.minimum
            return
        self.failure, self.wants_load = fault, False
        self._changed()
        await asyncio.sleep(min(2**self._deaths, _LONGEST_BACKOFF_SECONDS))
        self.wants_load = True

    async def _listen(self, worker: WorkerProcess) -> None:
        while True:
            match await worker.receive():
                case Stepped(tokens, stats):
                    self._journal.record(tokens)
                    self._metrics.stepped(stats)
                    if tokens:
                        self._deaths = 0
                        self._serve()
                case Loaded(footprint, problem):
                    self.footprint, self._fallback = footprint, problem
                    self._loading = False
                    self._journal.connect(worker.send)
                    self._resize(worker, self._grant)
                case Resized(grant, problem):
                    self._resized(grant, problem)
                case Failing(problem):
                    worker.kill(problem)
            self._changed()

    def _resize(self, worker: WorkerProcess, grant: int) -> None:
        # Until the worker answers, it may hold the most that it has been told to.
        self._filling = max(grant, self._filling or 0)
        worker.send(Resize(grant))
        # A wake may read every weight from a slow disk: allow it 50 MB a second.
        seconds = self._step_timeout + (self.footprint.weights / 50e6 if grant > self._filled else 0)
        stuck = Problem("WorkerStuck", f"the worker did not resize in {seconds:.0f} s", transient=True)
        self._deadline = asyncio.get_running_loop().call_later(seconds, worker.kill, stuck)

    def _resized(self, grant: int, problem: Problem | None) -> None:
        self._cancel_deadline()
        before = self.state
        self._filled, self._filling, self._out_of_memory = grant, None, problem
        self.loaded, self.wants_load, self.failure = True, False, None
        if problem:
            log.warning("%s", problem.message)
            self._may_grow = False
            asyncio.get_running_loop().call_later(_OUT_OF_MEMORY_RETRY_SECONDS, self._allow_growth)
        if self.state != before:
            log.info("%s, holding %s", self.state, format_size(self.held))
        if self.state != State.AWAKE:
            self.serving = False
        elif not self._journal.entries:
            self._serve()

    def _serve(self) -> None:
        if not self.serving and self.state == State.AWAKE:
            self.serving, self.wake_seconds = True, time.monotonic() - self._woken
            self._metrics.wakes.observe(self.wake_seconds)

    def _allow_growth(self) -> None:
        self._may_grow = True
        self._changed()

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
