"""An engine made of the real front's state machine, grant source and report. Only its worker is a stand-in.

Nothing in it moves by itself: `moves` lists what could happen next, and a test picks.
"""

import itertools
from dataclasses import replace
from functools import partial

from hotseat_engine.contract import OUT_OF_MEMORY, Crash, Demand, Problem
from hotseat_engine.front.grants.arbiter import ArbiterGrants
from hotseat_engine.front.grants.source import make_report
from hotseat_engine.front.workers import state_machine as machine
from hotseat_engine.front.workers.state import WorkerState
from hotseat_engine.ipc.heartbeat import Heartbeat
from hotseat_engine.ipc.messages import ImageProgress, Loaded, Resize, Resized
from hotseat_engine.ipc.worker_setup import WorkerSetup
from tests.operator.sizes import footprint

KILLED = Problem("WorkerKilled", "", transient=True)
STUCK = Problem("WorkerStuck", "", transient=True)
NO_ROOM = Problem(OUT_OF_MEMORY, "", transient=True)


class Worker:
    """A worker's memory. It knows only its messages, and works on after a kill until it has really died."""

    def __init__(self, footprint):
        self.footprint = footprint
        self.inbox, self.outbox = [], []
        # The grant that it fills, and the load or resize that it is in the middle of.
        self.filled, self.working_on = 0, None
        self.killed = self.dead = False
        self.fault = None

    def grant_for(self, message):
        if isinstance(message, machine.WriteImages):
            return 0
        return message.grant if isinstance(message, Resize) else self.footprint.serving

    def begin(self):
        self.working_on = self.inbox.pop(0)

    def finish(self, problem=None):
        message, self.working_on = self.working_on, None
        if isinstance(message, machine.WriteImages):
            self.outbox.append(ImageProgress(0, 0))
            return
        if not problem:
            self.filled = self.grant_for(message)
        resized = isinstance(message, Resize)
        self.outbox.append(Resized(self.filled, problem, 0.0) if resized else Loaded(self.footprint, None, 0))

    def die(self):
        self.dead, self.filled, self.working_on = True, 0, None


class Engine:
    """By default it needs 71 to be awake, so no two can be. It has loaded before, and has been stopped."""

    def __init__(self, name, weights=50, gpus=1, **sizes):
        self.name = name
        self.footprint = footprint(weights, **sizes)
        # The length of its longest request, while it has any.
        self.longest = 0
        self.gpus = gpus
        # What the workers of an earlier front still hold.
        self.lingering = 0
        self._requests = 0
        self._now = self._waiting_since = 0.0
        self._crash_ids = itertools.count()
        self._start_front(first_load=False)

    # What is really on the device.

    @property
    def held(self):
        return self.footprint.used(self._worker.filled) if self._worker else 0

    @property
    def mapping(self):
        """What the worker is on its way to holding, and may hold at any moment."""
        message = self._worker and self._worker.working_on
        return self.footprint.used(self._worker.grant_for(message)) if message else 0

    @property
    def awake(self):
        """Whether it has KV for its longest request too."""
        return self.held >= self.footprint.floor(self.longest if self.requests else 0)

    # The front.

    @property
    def fence(self):
        return self._grants.fence

    @property
    def requests(self):
        return self._requests

    @requests.setter
    def requests(self, count):
        self._requests = count
        self._handle(machine.DemandChanged(count > 0))

    def obey(self, order):
        if not self.lingering:
            self._grants.obey(order)

    def report(self, now):
        self._now = now
        if self.lingering:
            return None
        if self.awake or not self.requests:
            self._waiting_since = now
        longest, waited = self.longest if self.requests else 0, now - self._waiting_since
        demand = Demand(self.requests, load=self._workers.wants_load, waited=waited, longest=longest)
        report = make_report(self._grants, self._workers, demand, self._workers.problem)
        assert not (report.demand.any and any(self._workers.unwritten)), "it wants a turn too early"
        for holding in report.holdings.values():
            assert holding.claim >= max(self.held, self.mapping), "it claims less than it maps"
        return report

    # What can happen.

    def moves(self):
        """Everything that could happen next without a fault."""
        worker, moves = self._worker, []
        if self._spawn_due:
            moves.append(self._spawn)
        if worker and (worker.killed or worker.dead):
            moves.append(self._notice_death if worker.dead else worker.die)
        if worker and worker.outbox:
            moves.append(lambda: self._handle(worker.outbox.pop(0)))
        if worker and not worker.dead and (worker.working_on or worker.inbox):
            moves.append(worker.finish if worker.working_on else worker.begin)
        if self.requests and self._workers.awaits_token and self._workers.filled and self.awake:
            moves.append(partial(self._handle, machine.TokenMade()))
        if self._timers:
            moves.append(lambda: self._handle(self._timers.pop(0)))
        return moves

    def catch_up(self):
        while moves := self.moves():
            moves[0]()

    def begin_resize(self):
        """Goes on until the worker is in the middle of mapping or unmapping."""
        while not self.mapping and (moves := self.moves()):
            moves[0]()

    def fail_to_grow(self):
        if self.mapping > self.held and isinstance(self._worker.working_on, Resize):
            self._worker.finish(NO_ROOM)

    def lose_worker(self):
        if self._worker:
            self._worker.die()

    def suspect_worker(self):
        """The watchdog takes the worker to be stuck."""
        if self._worker:
            self._handle(machine.Faulted(STUCK, None))

    def restart_front(self, *, first_load=False):
        self.lingering += max(self.held, self.mapping)
        self._start_front(first_load=first_load)

    # What the real `Replica` and `Supervisor` do.

    def _start_front(self, *, first_load):
        setup = WorkerSetup(None, [], "cuda:0", self.footprint, self.footprint.maximum, max_batch_tokens=8)
        workers = WorkerState(setups=[setup], footprint=self.footprint, load_timeout=120)
        self._workers = replace(
            workers, loaded=not first_load, wants_load=first_load, has_requests=self.requests > 0
        )
        self._grants = ArbiterGrants(self.name, self.gpus, -1, self._on_grant)
        self._worker, self._spawn_due, self._timers = None, False, []
        if first_load:
            self._handle(machine.ImageMissing())

    def _on_grant(self, grant):
        self._handle(machine.Granted(grant))

    def _handle(self, event):
        self._workers, commands = machine.transition(self._workers, event, self._now)
        for command in commands:
            match command:
                case machine.Spawn():
                    assert self._worker is None
                    self._spawn_due = True
                case machine.WriteImages() | machine.LoadModel() | Resize():
                    self._worker.inbox.append(command)
                case machine.Kill(fault):
                    self._worker.killed, self._worker.fault = True, fault
                case machine.StartTimer(_, due):
                    self._timers.append(due)

    def _spawn(self):
        self._spawn_due = False
        if self._workers.wants_fork:
            self._worker = Worker(self.footprint)
        self._handle(machine.Forked() if self._worker else machine.Exited())

    def _notice_death(self):
        if not self._worker.killed:
            self._handle(machine.Faulted(KILLED, 0))
            return
        fault, self._worker = self._worker.fault, None
        if fault:
            crash = Crash(str(next(self._crash_ids)), fault.reason, "")
            self._handle(machine.Crashed(fault, Heartbeat(1, "resizing", phase=None), crash, False))
        else:
            self._handle(machine.Exited())
