"""A simulated GPU's arbiter: the real replica states, policy and ledger, with a delay for each write."""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from hotseat_engine.contract import Footprint, Holding, Report, State
from hotseat_operator.arbiter import ledger as ledgers
from hotseat_operator.arbiter.ledger import Entry, Ledger
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.simulator.batch import Job
from hotseat_operator.simulator.clock import Alarm, Clock, Compute, Lane
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.engine import Engine, GpuResources


@dataclass(frozen=True, slots=True)
class Change:
    """From this time on, a replica is in this state, and has requests or none."""

    time: float
    gpu: str
    model: str
    state: State
    busy: bool


class Gpu:
    """Owns one GPU's ledger and simulated engines. It follows `Arbiter`, on the simulator's clock."""

    def __init__(self, name: str, clock: Clock, costs: Costs, changes: list[Change]) -> None:
        self.name = name
        self.engines: dict[str, Engine] = {}
        self.states: dict[str, ReplicaState] = {}
        self.ledger = Ledger(origin=name, term=1, capacity=costs.gpu_memory)
        # Turns that began with a copy, turns cut short, and workers started again.
        self.swaps = self.pauses = self.restarts = 0
        self._clock = clock
        self._changes = changes
        lane = Lane(clock, costs.copy_rate)
        self._device = GpuResources(clock, costs, Compute(clock), lane, self._hear, self._confirm)
        self._alarm = Alarm(clock, self._plan)
        # The last plan's grants that the ledger has yet to follow.
        self._targets: dict[str, int] = {}

    def add(
        self, name: str, model: str, footprint: Footprint, terms: Terms, *, after: ReplicaState | None = None
    ) -> Engine:
        """Adds a replica, asleep if there is room and else stopped. One that comes `after` must load."""
        loaded = after is None
        fits = self.ledger.booked + footprint.overhead <= self.ledger.capacity
        grant = footprint.overhead if loaded and fits else 0
        entry = Entry(name, grant, grant, incarnation=name)
        self.ledger = replace(self.ledger, replicas=self.ledger.replicas | {name: entry})
        record = ReplicaRecord(name, name, (self.name,), terms, None)
        self.states[name] = ReplicaState(record, lambda order: None, self._clock.now, after)
        engine = self.engines[name] = Engine(name, model, footprint, self._device, grant if loaded else None)
        engine.report()
        return engine

    def remove(self, engine: Engine) -> None:
        del self.engines[engine.name], self.states[engine.name]
        self._targets.pop(engine.name, None)
        self.ledger = ledgers.remove_replica(self.ledger, engine.name)
        self._changes.append(Change(self._clock.now, self.name, engine.model, State.STOPPED, busy=False))
        self._alarm.set(self._clock.now)

    def submit(self, engine: Engine, job: Job) -> None:
        engine.submit(job)

    def _hear(self, engine: Engine, report: Report) -> None:
        state, now = self.states.get(engine.name), self._clock.now
        if state is None:
            return
        before, busy = state.report, bool(report.demand.requests)
        if before and (before.state, bool(before.demand.requests)) != (report.state, busy):
            self._changes.append(Change(now, self.name, engine.model, report.state, busy))
            self.swaps += report.state == State.AWAKE and before.state in (State.ASLEEP, State.LOADING)
            self.restarts += report.state == State.LOADING and report.loaded
        state.hear(report, now)
        self._alarm.set(now)

    def _confirm(self, engine: Engine, epoch: int, grant: int) -> None:
        if engine.name in self.states:
            holding = Holding(self.name, epoch, grant, grant)
            self.ledger = ledgers.apply_report(self.ledger, engine.name, engine.name, engine.name, holding)
            self._apply_targets()

    def _plan(self) -> None:
        now, entries = self._clock.now, self.ledger.replicas
        inputs = [
            turn_input
            for name, state in self.states.items()
            if (turn_input := state.turn_input(entries[name].grant if state.target is None else state.target))
        ]
        planned = plan(self.ledger.capacity, inputs, now)
        for replica in inputs:
            target = planned.grants[replica.name]
            self.states[replica.name].plan(replica, target, now)
            if target != replica.grant:
                self._targets[replica.name] = target
                self.pauses += bool(replica.demand.requests) and target < replica.floor <= replica.grant
        self._alarm.set(None if planned.again_at == math.inf else planned.again_at)
        self._apply_targets()

    def _apply_targets(self) -> None:
        if not self._targets:
            return
        epoch, self.ledger = self.ledger.epoch, ledgers.apply_targets(self.ledger, self._targets)
        for name, target in list(self._targets.items()):
            entry = self.ledger.replicas[name]
            if entry.grant == target:
                del self._targets[name]
            if entry.epoch > epoch:
                obey = partial(self.engines[name].obey, entry.epoch, entry.grant)
                self._clock.after(self._device.costs.hand_over / 2, obey)


class InOrderGpu(Gpu):
    """A GPU behind one queue. No request is let in while an earlier one waits for its model's turn."""

    def __init__(self, name: str, clock: Clock, costs: Costs, changes: list[Change]) -> None:
        super().__init__(name, clock, costs, changes)
        self._queue: deque[tuple[Engine, Job]] = deque()
        # The replica whose turn the queue is waiting for.
        self._ahead: Engine | None = None

    def submit(self, engine: Engine, job: Job) -> None:
        self._queue.append((engine, job))
        self._let_in()

    def _plan(self) -> None:
        super()._plan()
        self._let_in()

    def _let_in(self) -> None:
        if self._ahead and self._has_turn(self._ahead):
            self._ahead = None
        while self._queue and self._ahead is None:
            engine, job = self._queue.popleft()
            self._ahead = None if self._has_turn(engine) else engine
            engine.submit(job)

    def _has_turn(self, engine: Engine) -> bool:
        return (self.states[engine.name].target or 0) >= engine.footprint.minimum
