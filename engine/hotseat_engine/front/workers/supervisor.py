"""Keeps the workers inside the grant: starts, resizes and stops them, and restarts all when one dies."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from hotseat_engine.contract import OUT_OF_MEMORY, Problem, State
from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.requests.journal import Journal
from hotseat_engine.front.workers.channel import new_address
from hotseat_engine.front.workers.fallbacks import combined, fallback_after
from hotseat_engine.front.workers.ranks import Ranks
from hotseat_engine.front.workers.restarts import Restarts
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.front.workers.watchdog import STUCK, Timeouts, last_heartbeat, until_stuck
from hotseat_engine.ipc.heartbeat import Heartbeat, Phase, write_heartbeat
from hotseat_engine.ipc.messages import (
    WORKER_FAILED,
    WRONG_NUMBERS,
    Failing,
    Load,
    Loaded,
    Resize,
    Resized,
    SetSleepLevel,
    SleepLevelSet,
    Stats,
    Stepped,
    ToFront,
)
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

_LONGEST_GROWTH_PAUSE = 60
# KV grows by this many chunks at a time, so that neither a step nor a shrink waits for all of a large grant.
_GROWTH_CHUNKS = 32


class Supervisor:
    def __init__(
        self,
        setups: list[WorkerSetup],
        journal: Journal,
        metrics: Metrics,
        *,
        spawner: Spawner,
        timeouts: Timeouts,
        changed: Callable[[], None],
    ) -> None:
        self._setups, self._setup = setups, setups[0]
        self.footprint = self._setup.footprint
        self.loaded = False
        # Why no worker stays up.
        self.failure: Problem | None = None
        self.wants_load = True
        self.serving = False
        self.wake_seconds = self.copy_rate = 0.0
        self.restarts = Restarts()
        self._journal = journal
        self._metrics = metrics
        self._spawner = spawner
        self._timeouts = timeouts
        self._changed = changed
        self._grant = 0
        self._due = asyncio.Event()
        self._woken = 0.0
        self._ranks: Ranks | None = None
        # The grant that the worker fills, and one that it has been told to fill.
        self._filled = 0
        self._filling: int | None = None
        self._loading = False
        self._checksum: int | None = None
        # What workers go without: since one died of it, the latest first, and by the present one's choice.
        self._fallbacks: list[Problem] = []
        self._own_fallback: Problem | None = None
        self._out_of_memory: Problem | None = None
        self._may_grow = True
        self._growth_pause = 1
        self._sleep_level_set: asyncio.Future[Problem | None] | None = None

    @property
    def held(self) -> int:
        return self.footprint.used(max(self._filled, self._filling or 0))

    @property
    def state(self) -> State:
        if self.failure:
            return State.FAILED
        # A worker that was killed for a fault can take long to go, and holds its memory until then.
        if self._filled and not (self._ranks and self._ranks.fault):
            return self.footprint.state(self._filled)
        if self.held:
            return State.LOADING
        return State.PENDING if self.wants_load else State.STOPPED

    @property
    def problem(self) -> Problem | None:
        own = [self._own_fallback] if self._own_fallback else []
        return self.failure or self._out_of_memory or combined([*self._fallbacks, *own])

    def follow(self, grant: int) -> None:
        """Moves toward `grant`. Called whenever the grant or the demand has changed."""
        if self._grant < self.footprint.minimum <= grant:
            self._woken = time.monotonic()
        self._grant = grant
        ranks = self._ranks
        if ranks is None:
            self._due.set()
        elif grant < (self.footprint.minimum if self._loading else self.footprint.overhead):
            ranks.kill(None)
        elif self._filling is None and (grant < self._filled or (grant > self._filled and self._may_grow)):
            self._resize(ranks, grant)

    async def set_sleep_level(self, level: int) -> Problem | None:
        """Has a loaded worker keep its image where this sleep level has it. One call at a time."""
        if self._ranks is None or self._loading:
            return None
        self._sleep_level_set = asyncio.get_running_loop().create_future()
        self._ranks.send(SetSleepLevel(level))
        return await self._sleep_level_set

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if (self.wants_load or self._journal.entries) and self._grant >= self.footprint.minimum:
                fault, rank = await self._run_ranks()
                if fault:
                    await self._recover_from(fault, rank)
                self._changed()

    async def _run_ranks(self) -> tuple[Problem | None, int | None]:
        """Returns once every rank is gone, with what went wrong, and on which."""
        self._loading, self._filling = True, self.footprint.minimum
        self._woken = time.monotonic()
        spawner, relay = self._spawner, new_address()
        for heartbeat_fd in spawner.heartbeat_fds:
            write_heartbeat(heartbeat_fd, Heartbeat())
        os.ftruncate(spawner.rendezvous_fd, 0)
        try:
            # A slow import must not keep it from giving its turn back.
            if not await spawner.imported(lambda: self._grant >= self.footprint.minimum):
                return None, None
            async with Ranks.running(spawner, len(self._setups)) as ranks, asyncio.TaskGroup() as tasks:
                self._ranks = ranks
                attending = [tasks.create_task(self._watch(ranks))]
                for setup, worker in zip(self._setups, ranks.workers, strict=True):
                    known = replace(setup, footprint=self.footprint, checksum=self._checksum)
                    worker.channel.send(
                        Load(known, spawner.heartbeat_fds[setup.rank], spawner.rendezvous_fd, relay)
                    )
                    hear = partial(self._hear, ranks, setup.rank)
                    attending.append(tasks.create_task(worker.channel.listen(hear)))
                self._changed()
                await ranks.lose_one()
                for task in attending:
                    task.cancel()
                return ranks.fault, ranks.culprit
        except OSError as error:
            reason = STUCK if isinstance(error, TimeoutError) else WORKER_FAILED
            return Problem(reason, f"could not start a worker: {error}", transient=True), 0
        finally:
            self._journal.connect(None)
            self._ranks, self._filled, self._filling, self.serving = None, 0, None, False
            self._out_of_memory = None
            self._note_sleep_level_set(None)
            self._metrics.stepped(Stats())

    async def _watch(self, ranks: Ranks) -> None:
        ranks.kill(
            *await until_stuck(self._spawner.heartbeat_fds, ranks.stopped, self._setup, self._timeouts)
        )
        self._changed()

    async def _recover_from(self, fault: Problem, rank: int | None) -> None:
        heartbeat = last_heartbeat(self._spawner.heartbeat_fds, rank)
        self.restarts.report(fault, rank, heartbeat)
        self._metrics.died(fault.reason)
        self.wants_load = True
        if fault.reason == WRONG_NUMBERS:
            # The image may be what is wrong, so the next worker makes it anew.
            self._checksum = None
        fell_back = self._fall_back(fault, heartbeat)
        if self._journal.blame(heartbeat.requests, fault):
            return
        pause, failed = self.restarts.count(fault, heartbeat)
        hung = fault.reason == STUCK and heartbeat.doing == "loading" and not fell_back
        if hung and (rest := self.restarts.count_hung_load(self._timeouts.load)):
            message = f"{fault.message} {heartbeat.where}. If it is only slow, raise --load-timeout."
            fault, pause, failed = replace(fault, message=message), max(pause, rest), True
        if failed:
            self.failure, self.wants_load = fault, False
        self._changed()
        await asyncio.sleep(pause)
        self.wants_load = True

    def _fall_back(self, fault: Problem, heartbeat: Heartbeat) -> bool:
        """Whether the next workers go without something that this one had."""
        fallback = fallback_after(fault, heartbeat, self._setups)
        if fallback:
            log.warning("%s", fallback.problem.message)
            self._setups = fallback.setups
            self._fallbacks.insert(0, fallback.problem)
        # A worker that has fallen back by itself may not fit in what the one before it measured either.
        outgrown = fault.reason == OUT_OF_MEMORY and heartbeat.phase == Phase.REHEARSING
        if outgrown or (fallback and fallback.remeasure):
            self.footprint, self._own_fallback = self._setup.footprint, None
        return fallback is not None

    def _hear(self, ranks: Ranks, rank: int, message: ToFront) -> None:
        """Ranks other than 0 say nothing but their last words."""
        match message:
            case Stepped() as step:
                self._stepped(step)
                return
            case Loaded(footprint) if footprint.minimum > self._setup.largest_grant:
                needs, has = map(format_size, (footprint.minimum, self._setup.largest_grant))
                ranks.kill(
                    Problem("DoesNotFit", f"as measured it needs {needs} of {has}. Lower maxModelLen."),
                    rank,
                )
            case Loaded(footprint, problem, checksum):
                self.footprint, self._own_fallback, self._checksum = footprint, problem, checksum
                self._loading, self.restarts.hung_loads = False, 0
                self._filling = footprint.minimum
                self._journal.connect(ranks.send)
                self._resize(ranks, self._grant)
            case Resized(grant, problem, copy_rate):
                self.copy_rate = copy_rate
                self._resized(grant, problem)
            case SleepLevelSet(problem):
                self._note_sleep_level_set(problem)
            case Failing(problem):
                ranks.kill(problem, rank)
        self._changed()

    def _stepped(self, step: Stepped) -> None:
        """Most steps change nothing that anyone waits for, and then nobody is told."""
        self._journal.record(step.tokens)
        self._metrics.stepped(step.stats)
        self._metrics.copied(step.copied)
        self._metrics.verified(step.verdicts)
        if step.tokens:
            self.restarts.in_a_row = 0
            if not self.serving:
                self._serve()
                self._changed()

    def _resize(self, ranks: Ranks, grant: int) -> None:
        reach = max(self._filled, self.footprint.minimum) + _GROWTH_CHUNKS * self.footprint.chunk
        if reach < min(grant, self.footprint.maximum):
            grant = reach
        # Until the worker answers, it may hold the most that it has been told to.
        self._filling = max(grant, self._filling or 0)
        ranks.send(Resize(grant))

    def _resized(self, grant: int, problem: Problem | None) -> None:
        before = self.state
        self._filled, self._filling, self._out_of_memory = grant, None, problem
        self.loaded, self.wants_load, self.failure = True, False, None
        self._may_grow = problem is None
        if problem:
            log.warning("%s", problem.message)
            # A try stalls the step loop, so one that serves tries ever more rarely.
            self._growth_pause = (
                min(2 * self._growth_pause, _LONGEST_GROWTH_PAUSE) if self.state == State.AWAKE else 1
            )
            asyncio.get_running_loop().call_later(self._growth_pause, self._allow_growth)
        if self.state != before:
            log.info("%s, holding %s", self.state, format_size(self.held))
        if self.state != State.AWAKE:
            self.serving = False
        elif not self._journal.entries:
            self._serve()

    def _note_sleep_level_set(self, problem: Problem | None) -> None:
        if self._sleep_level_set and not self._sleep_level_set.done():
            self._sleep_level_set.set_result(problem)

    def _serve(self) -> None:
        if not self.serving and self.state == State.AWAKE:
            self.serving, self.wake_seconds = True, time.monotonic() - self._woken
            self._metrics.wakes.observe(self.wake_seconds)

    def _allow_growth(self) -> None:
        self._may_grow = True
        self._changed()
