"""One GPU's arbiter: hears reports, plans, writes the ledger, and only then sends grants."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec

from hotseat_engine.contract import Attach, Grant, Order, Report
from hotseat_operator.arbiter import ledger as ledgers
from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.arbiter.multi_gpu import LedgerView, writable
from hotseat_operator.arbiter.platform import Lease, Member, Platform
from hotseat_operator.arbiter.replica_state import RESEND_SECONDS, ReplicaState
from hotseat_operator.policy.turns.multi_gpu import Snapshot, plan_together
from hotseat_operator.policy.turns.plan import Plan, plan
from hotseat_operator.policy.usage import Usage

log = logging.getLogger(__name__)

# A replica that keeps another waiting, and has not answered for this long, should be killed.
SILENCE_SECONDS = 120.0
_RETRY_SECONDS = (0.0, 0.1, 0.5, 1.0, 2.0)


class Deposed(Exception):
    """A later operator has taken the ledger over."""


class Arbiter:
    def __init__(
        self,
        gpu: str,
        capacity: int,
        platform: Platform,
        clock: Callable[[], float] = time.monotonic,
        peers: Mapping[str, "Arbiter"] | None = None,
    ) -> None:
        """`peers` are the arbiters of all GPUs, by name. Those that share a replica plan together."""
        self.gpu = gpu
        self.capacity = capacity
        # Why it is out of service for a fault. Every grant is then zero.
        self.eviction: str | None = None
        self.states: dict[str, ReplicaState] = {}
        # As last written. They are acted on only while `_certain`.
        self.lease: Lease | None = None
        self.ledger: Ledger | None = None
        self._certain = False
        # Its last round failed, so no turn that needs this GPU can begin.
        self._failing = False
        self._peers = {} if peers is None else peers
        self._started = clock()
        self._unseated: dict[str, float] = {}
        self._term: int | None = None
        self._platform = platform
        self._clock = clock
        self._due = asyncio.Event()

    def seat(
        self, member: Member, send: Callable[[Order], None], *, after: ReplicaState | None = None
    ) -> None:
        """`after` is another replica of its model, whose demand it can expect."""
        self.states.setdefault(member.name, ReplicaState(member, send, self._clock(), after)).member = member
        self.poke()

    def unseat(self, name: str) -> None:
        """Its booking stays until the platform says that it has ended."""
        if self.states.pop(name, None):
            self._unseated[name] = self._clock()
        self.poke()

    def hear(self, name: str, report: Report | None) -> None:
        if seat := self.states.get(name):
            seat.hear(report, self._clock())
            self.poke()

    def poke(self) -> None:
        self._due.set()

    def doubt(self) -> None:
        """The Lease may not be as it was written."""
        self._certain = False
        self.poke()

    def usage(self, name: str) -> Usage:
        return self.states[name].history.usage(self._clock()) if name in self.states else Usage()

    def departed(self) -> list[str]:
        """The UIDs of replicas that are booked, and have no seat."""
        entries = self.ledger.replicas if self.ledger else {}
        return sorted(entry.uid for name, entry in entries.items() if name not in self.states)

    def silent(self) -> list[str]:
        """Replicas that should be killed, since nothing else will free their bytes for one that waits."""
        reports = [seat.report for seat in self.states.values() if seat.report]
        if not self._certain or not any(report.demand.any and not report.serving for report in reports):
            return []
        limit = self._clock() - SILENCE_SECONDS
        return [name for name, seat in self.states.items() if (seat.silent_since or math.inf) < limit]

    def unaccounted(self) -> list[str]:
        """Replicas whose bytes have been out of reach for twice as long as it takes to get one killed."""
        entries = self.ledger.replicas if self.ledger and self._certain else {}
        since = {
            name: self.states[name].silent_since
            if name in self.states
            else self._unseated.get(name, self._started)
            for name, entry in entries.items()
            if entry.booking
        }
        return [
            name for name, when in since.items() if (when or math.inf) < self._clock() - 2 * SILENCE_SECONDS
        ]

    async def run(self, changed: Callable[[Ledger | None], None]) -> None:
        """Runs until cancelled or `Deposed`. `changed` hears of each write, with the ledger before it."""
        failures = 0
        while True:
            self._due.clear()
            before = self.ledger
            try:
                again_at, failures = await self.step(), 0
            except Deposed:
                raise
            except Exception as error:
                log.warning("GPU %s: cannot keep the ledger, and will try again: %r", self.gpu, error)
                await asyncio.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
                again_at, failures = 0.0, failures + 1
            if self.ledger is not before:
                changed(before)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if again_at == math.inf else again_at - self._clock()):
                    await self._due.wait()

    async def step(self) -> float:
        """One round. Returns when the next is due, if nothing happens before."""
        before, failing = (self.ledger, self._failing), True
        try:
            again_at, failing = await self._round(), False
        finally:
            self._failing = failing
            if self.ledger is not before[0] or failing != before[1]:
                for arbiter in self._tied():
                    arbiter.poke()
        return again_at

    async def _round(self) -> float:
        lease, written = await self._own_ledger()
        ledger = self._settled(written)
        if self.eviction:
            targets, again_at = self._emptied(ledger)
        elif any(seat.member.others for seat in self.states.values()):
            targets, again_at = self._planned_together(ledger)
        else:
            targets, again_at = self._planned(ledger)
        ledger = ledgers.apply_targets(ledger, targets)
        if ledger != written:
            await self._write(self._with_turns(lease, written, ledger), ledger)
        return min(again_at, self._clock() + RESEND_SECONDS) if self._tell(ledger) else again_at

    async def _own_ledger(self) -> tuple[Lease, Ledger]:
        if self._certain and self.lease and self.ledger:
            holdings = [seat.report.holdings.get(self.gpu) for seat in self.states.values() if seat.report]
            # An engine on another ledger may know of a newer one, and must not be pulled back from it.
            strayed = any(holding and holding.ledger != self.ledger.origin for holding in holdings)
            if not strayed or await self._platform.read(self.gpu) == self.lease:
                return self.lease, self.ledger
        self._certain = False
        lease = await self._platform.read(self.gpu)
        found = ledgers.decode(lease.ledger, lease.uid)
        if found is None:
            known = {name: entry.uid for name, entry in self.ledger.replicas.items()} if self.ledger else {}
            found = ledgers.new_ledger(
                lease.uid, lease.version, self.capacity, known | await self._platform.alive(self.gpu)
            )
        if self._term is not None and found.term > self._term:
            raise Deposed(f"the ledger of GPU {self.gpu} was taken over by another operator")
        ledger = ledgers.take_over(found, self._term or found.term + 1)
        lease = await self._write(lease, ledger)
        self._term = ledger.term
        for seat in self.states.values():
            seat.target = None
        return lease, ledger

    async def _write(self, lease: Lease, ledger: Ledger) -> Lease:
        self._certain = False
        lease = await self._platform.write(self.gpu, replace(lease, ledger=ledgers.encode(ledger)))
        self.lease, self.ledger, self._certain = lease, ledger, True
        return lease

    def _emptied(self, ledger: Ledger) -> tuple[dict[str, int], float]:
        for seat in self.states.values():
            seat.target = None
        return dict.fromkeys(ledger.replicas, 0), math.inf

    def _settled(self, ledger: Ledger) -> Ledger:
        """The ledger with every confirmation and every end taken in."""
        for name, seat in self.states.items():
            if seat.report and (holding := seat.report.holdings.get(self.gpu)):
                ledger = ledgers.apply_report(ledger, name, seat.member.uid, seat.report.incarnation, holding)
        for name, entry in ledger.replicas.items():
            if name not in self.states and self._platform.ended(self.gpu, entry.uid):
                ledger = ledgers.remove_replica(ledger, name)
        self._unseated = {name: when for name, when in self._unseated.items() if name in ledger.replicas}
        return msgspec.structs.replace(ledger, capacity=self.capacity)

    def _planned(self, ledger: Ledger) -> tuple[dict[str, int], float]:
        snapshot, now = self._snapshot(ledger), self._clock()
        planned = plan(snapshot.capacity, snapshot.contenders, now)
        self._adopt(snapshot, planned, ledger, now)
        return planned.grants, planned.again_at

    def _planned_together(self, ledger: Ledger) -> tuple[dict[str, int], float]:
        """Plans for all GPUs that are tied to this one at once. Each arbiter writes only its own part."""
        arbiters, books = {self.gpu: self}, {self.gpu: LedgerView(ledger, self.states)}
        for each in self._tied():
            if each.ledger and not each.eviction and not each._failing:
                arbiters[each.gpu], books[each.gpu] = (
                    each,
                    LedgerView(each._settled(each.ledger), each.states),
                )
        snapshots = {gpu: each._snapshot(books[gpu].ledger) for gpu, each in arbiters.items()}
        members = (seat.member for each in arbiters.values() for seat in each.states.values())
        now = self._clock()
        plans = plan_together(snapshots, {each.name: each.gpus for each in members if each.others}, now)
        for gpu, each in arbiters.items():
            if each._adopt(snapshots[gpu], plans[gpu], books[gpu].ledger, now) and each is not self:
                each.poke()
        return writable(self.gpu, plans[self.gpu].grants, books), plans[self.gpu].again_at

    def _tied(self) -> list["Arbiter"]:
        """The other arbiters that it shares a replica with, or that those do."""
        group, seen = [self], {self.gpu}
        for arbiter in group:
            for member in (seat.member for seat in arbiter.states.values() if seat.member.others):
                group += [self._peers[gpu] for gpu in member.gpus if gpu not in seen and gpu in self._peers]
                seen.update(member.gpus)
        return group[1:]

    def _snapshot(self, ledger: Ledger) -> Snapshot:
        room, contenders = ledger.capacity, []
        for name, entry in ledger.replicas.items():
            seat, contender = self.states.get(name), None
            if seat and seat.report and seat.report.incarnation == entry.incarnation:
                contender = seat.contender(entry.grant if seat.target is None else seat.target)
            if contender:
                contenders.append(contender)
            else:
                room -= entry.booking
        if sum(each.grant for each in contenders) > room:
            # The last plan counted on bytes that have gone out of reach.
            contenders = [
                replace(each, grant=min(each.grant, ledger.replicas[each.name].grant)) for each in contenders
            ]
        return Snapshot(room, contenders)

    def _adopt(self, snapshot: Snapshot, planned: Plan, ledger: Ledger, now: float) -> bool:
        """True if the plan changes anything."""
        for each in snapshot.contenders:
            seat, target = self.states[each.name], planned.grants[each.name]
            seat.plan(each, target, now)
            if each.grant < each.floor <= min(target, ledger.replicas[each.name].grant):
                seat.carry_on(now)
        return any(planned.grants[each.name] != each.grant for each in snapshot.contenders)

    def _with_turns(self, lease: Lease, before: Ledger, after: Ledger) -> Lease:
        for name, entry in after.replicas.items():
            seat, earlier = self.states.get(name), before.replicas.get(name)
            footprint = seat.report.footprint if seat and seat.report else None
            had = 0 if earlier is None else earlier.grant if earlier.incarnation else entry.grant
            if footprint and had < footprint.minimum <= entry.grant:
                lease = replace(lease, holder=name, transitions=lease.transitions + 1)
        return lease

    def _tell(self, ledger: Ledger) -> bool:
        """Sends each replica what it has yet to take in. True if any has something."""
        now, pending = self._clock(), False
        for name, seat in self.states.items():
            entry, order = ledger.replicas.get(name), self._order(ledger, seat)
            if order:
                seat.tell(order, now)
                pending = True
            owes = entry is not None and (entry.booking > entry.grant or (entry.booking and not seat.report))
            seat.silent_since = (seat.silent_since or now) if owes else None
        return pending

    def _order(self, ledger: Ledger, seat: ReplicaState) -> Order | None:
        if seat.report is None:
            return None
        holding, entry = seat.report.holdings.get(self.gpu), ledger.replicas.get(seat.member.name)
        if holding is None or holding.ledger != ledger.origin:
            theirs = {gpu: self._peers[gpu].ledger for gpu in seat.member.gpus if gpu in self._peers}
            origins = {gpu: each.origin for gpu, each in (theirs | {self.gpu: ledger}).items() if each}
            return Attach(origins) if len(origins) == len(seat.member.gpus) else None
        if entry and entry.incarnation == seat.report.incarnation and holding.epoch < entry.epoch:
            return Grant(self.gpu, seat.report.incarnation, entry.epoch, entry.grant)
        return None
