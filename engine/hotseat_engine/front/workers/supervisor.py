"""The shell around the workers' state machine: it turns what happens into events, and runs the commands."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Callable
from functools import partial

from hotseat_engine.contract import Crash, Problem
from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.requests.journal import Journal
from hotseat_engine.front.workers.channel import new_address
from hotseat_engine.front.workers.ranks import Ranks
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.front.workers.state import Refit, WorkerPhase, WorkerState
from hotseat_engine.front.workers.state_machine import (
    ChunkKept,
    Command,
    ConnectJournal,
    Crashed,
    DemandChanged,
    Event,
    Exited,
    Faulted,
    Forked,
    Granted,
    ImageMissing,
    Kill,
    LoadModel,
    Log,
    RecordWake,
    SleepLevelChosen,
    Spawn,
    SpawnerMissing,
    StartTimer,
    TokenMade,
    WriteImages,
    transition,
)
from hotseat_engine.front.workers.watchdog import STUCK, Timeouts, last_heartbeat, until_stuck
from hotseat_engine.front.workers.weight_images import empty_images, move_images_to_disk
from hotseat_engine.ipc.heartbeat import Heartbeat, write_heartbeat
from hotseat_engine.ipc.messages import (
    WORKER_FAILED,
    Failing,
    ImageProgress,
    LimitSteps,
    Load,
    Loaded,
    Pace,
    Resize,
    Resized,
    SetSleepLevel,
    SleepLevelSet,
    Stats,
    Stepped,
    ToFront,
    WriteImage,
)
from hotseat_engine.ipc.worker_setup import WorkerSetup

log = logging.getLogger(__name__)


class Supervisor:
    """Keeps a replica's workers inside its grant, and restarts all of them when one dies.

    It owns the worker processes and the current `WorkerState`, and decides nothing: read `state_machine.py`
    for the decisions. Events come from two sides. The replica calls the `set_` methods and `limit_steps`,
    which never call back. The workers and the timers cause all other events, and each of those ends with a
    call of `on_state`. A step's results go straight to the journal.
    """

    def __init__(
        self,
        setups: list[WorkerSetup],
        journal: Journal,
        metrics: Metrics,
        *,
        spawner: Spawner,
        timeouts: Timeouts,
        on_state: Callable[[WorkerState], None],
    ) -> None:
        self.workers = WorkerState(setups=setups, footprint=setups[0].footprint, load_timeout=timeouts.load)
        # How fast the latest workers were. It outlives them, since the next ones will be much the same.
        self.pace = Pace()
        self._step_limit = LimitSteps(None)
        self._journal = journal
        self._metrics = metrics
        self._spawner = spawner
        self._timeouts = timeouts
        self._on_state = on_state
        self._spawn_due = asyncio.Event()
        # The latest processes. The state machine commands them only while they exist.
        self._ranks = Ranks([])
        # It is held while processes exist, and while the front itself moves the weight image.
        self._image_in_use = asyncio.Lock()
        self._sleep_level_reply: asyncio.Future[Problem | None] | None = None
        self._apply(ImageMissing())

    def set_grant(self, grant: int) -> None:
        if grant != self.workers.grant:
            self._apply(Granted(grant))

    def set_demand(self, *, has_requests: bool) -> None:
        if has_requests != self.workers.has_requests:
            self._apply(DemandChanged(has_requests))

    def limit_steps(self, seconds: float | None) -> None:
        if seconds != self._step_limit.seconds:
            self._step_limit = LimitSteps(seconds)
            if self._takes_messages():
                self._ranks.send(self._step_limit)

    def refit(self, refit: Refit) -> None:
        """Replaces the workers, if there are any, by ones with other slots. This does call `on_state`."""
        self._handle(refit)

    async def set_sleep_level(self, level: int) -> Problem | None:
        """Moves the weight image for this sleep level. Returns why it could not.

        The replica must be asleep, and only one call may be in progress at a time.
        """
        # A move goes on even if its caller has left, so the lock and the record of the level must too.
        return await asyncio.shield(self._move_image(level))

    async def run(self) -> None:
        """Runs one set of processes for each `Spawn` command, until it is cancelled."""
        while True:
            await self._spawn_due.wait()
            self._spawn_due.clear()
            async with self._image_in_use:
                fault, rank = await self._run_workers()
                if any(self.workers.unwritten):
                    # A writer that was killed could not give back the memory or the disk that it had filled.
                    await asyncio.to_thread(empty_images, self.workers.setups)
            self._handle(self._report_crash(fault, rank) if fault else Exited())

    async def _move_image(self, level: int) -> Problem | None:
        problem = None
        if self._takes_messages():
            self._sleep_level_reply = asyncio.get_running_loop().create_future()
            self._ranks.send(SetSleepLevel(level))
            problem = await self._sleep_level_reply
        # There were no workers, or they died as they moved it. Only workers move an image back to memory.
        if level == 2 and not self._takes_messages() and not self.workers.grant_serves:
            async with self._image_in_use:
                problem = await asyncio.to_thread(move_images_to_disk, self.workers.setups)
        if problem is None:
            self._apply(SleepLevelChosen(level))
        return problem

    def _takes_messages(self) -> bool:
        return self.workers.phase in (WorkerPhase.RUNNING, WorkerPhase.RESIZING)

    def _handle(self, event: Event) -> None:
        self._apply(event)
        self._on_state(self.workers)

    def _apply(self, event: Event) -> None:
        self.workers, commands = transition(self.workers, event, time.monotonic())
        for command in commands:
            self._carry_out(command)

    def _carry_out(self, command: Command) -> None:
        match command:
            case Resize():
                self._ranks.send(command)
            case Spawn():
                self._spawn_due.set()
            case WriteImages(setups):
                for setup, writer in zip(setups, self._ranks.workers, strict=True):
                    writer.channel.send(WriteImage(setup, self._spawner.heartbeat_fds[setup.rank]))
            case LoadModel(setups):
                spawner, broadcast_address = self._spawner, new_address()
                for setup, worker in zip(setups, self._ranks.workers, strict=True):
                    heartbeat_fd = spawner.heartbeat_fds[setup.rank]
                    worker.channel.send(Load(setup, heartbeat_fd, spawner.rendezvous_fd, broadcast_address))
            case ConnectJournal():
                self._ranks.send(self._step_limit)
                self._journal.connect(self._ranks.send)
            case Kill(fault, rank):
                self._ranks.kill(fault, rank)
            case StartTimer(seconds, event):
                asyncio.get_running_loop().call_later(seconds, self._handle, event)
            case RecordWake(seconds):
                self._metrics.wakes.observe(seconds)
            case Log(level, message):
                log.log(level, "%s", message)

    def _on_message(self, rank: int, message: ToFront) -> None:
        """Takes a worker's message. Ranks other than 0 send nothing but `ImageProgress` and `Failing`."""
        match message:
            case Stepped():
                self._on_step(message)
            case ImageProgress() | Loaded() | Resized():
                self._handle(message)
            case Pace():
                self.pace = message
            case Failing(problem):
                self._handle(Faulted(problem, rank))
            case SleepLevelSet(problem):
                self._reply_to_sleep_level(problem)

    def _on_step(self, step: Stepped) -> None:
        self._journal.record(step.tokens)
        self._journal.record_pooled(step.pooled)
        self._metrics.stepped(step.stats)
        self._metrics.copied(step.copied)
        self._metrics.verified(step.verdicts)
        if (step.tokens or step.pooled) and self.workers.awaits_token:
            self._handle(TokenMade())
        elif step.stats.kept_chunk and not self.workers.serving:
            self._handle(ChunkKept())

    async def _run_workers(self) -> tuple[Problem | None, int | None]:
        """Forks the workers, and returns once all are gone, with the fault, if any, and its rank."""
        spawner = self._spawner
        for heartbeat_fd in spawner.heartbeat_fds:
            write_heartbeat(heartbeat_fd, Heartbeat())
        os.ftruncate(spawner.rendezvous_fd, 0)
        try:
            if not spawner.ready:
                self._handle(SpawnerMissing())
                await spawner.imported()
            if not self.workers.wants_fork:
                return None, None
            async with Ranks.running(spawner, len(self.workers.setups)) as self._ranks:
                await self._monitor(self._ranks)
                return self._ranks.fault, self._ranks.culprit
        except OSError as error:
            reason = STUCK if isinstance(error, TimeoutError) else WORKER_FAILED
            return Problem(reason, f"could not start a worker: {error}", transient=True), 0
        finally:
            self._journal.connect(None)
            self._reply_to_sleep_level(None)
            self._metrics.stepped(Stats())

    async def _monitor(self, ranks: Ranks) -> None:
        """Listens to the workers and watches their heartbeats, until one of them has ended."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._watch(ranks))]
            for rank, worker in enumerate(ranks.workers):
                tasks.append(group.create_task(worker.channel.listen(partial(self._on_message, rank))))
            self._handle(Forked())
            await ranks.until_one_ends()
            if ranks.fault:
                self._handle(Faulted(ranks.fault, ranks.culprit))
            for task in tasks:
                task.cancel()

    async def _watch(self, ranks: Ranks) -> None:
        heartbeat_fds, setup = self._spawner.heartbeat_fds, self.workers.setups[0]
        fault, rank = await until_stuck(
            heartbeat_fds, ranks.stopped_rank, setup, self._timeouts, self._has_work
        )
        self._handle(Faulted(fault, rank))

    def _has_work(self) -> bool:
        moves_image = self._sleep_level_reply is not None and not self._sleep_level_reply.done()
        return self.workers.has_requests or self.workers.phase is not WorkerPhase.RUNNING or moves_image

    def _report_crash(self, fault: Problem, rank: int | None) -> Crashed:
        """Finds out what the dead workers were doing, and has the journal suspect their last requests."""
        heartbeat = last_heartbeat(self._spawner.heartbeat_fds, rank)
        who = "all ranks" if rank is None else f"rank {rank}"
        crash = Crash(secrets.token_hex(6), fault.reason, f"{who}, {heartbeat.where}: {fault.message}")
        log.error("%s: %s", crash.reason, crash.message)
        self._metrics.died(fault.reason)
        request_suspected = self._journal.blame(heartbeat.requests, fault, heartbeat.text_ends)
        return Crashed(fault, heartbeat, crash, request_suspected)

    def _reply_to_sleep_level(self, problem: Problem | None) -> None:
        if self._sleep_level_reply and not self._sleep_level_reply.done():
            self._sleep_level_reply.set_result(problem)
