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
from hotseat_operator.arbiter.causes import cause_before_turn, cause_in_turn
from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.arbiter.multi_gpu import LedgerView, writable
from hotseat_operator.arbiter.platform import Lease, Platform, ReplicaRecord
from hotseat_operator.arbiter.replica_state import RESEND_SECONDS, ReplicaState
from hotseat_operator.policy.turns.multi_gpu import GpuSnapshot, plan_together
from hotseat_operator.policy.turns.plan import Plan, plan
from hotseat_operator.policy.usage import Usage
from hotseat_shared.backoff import Backoff

log = logging.getLogger(__name__)

# A replica that keeps another waiting, and has not answered for this long, should be killed.
SILENCE_SECONDS = 120.0
# A failed round is tried again at once, and then after short pauses, since no swap happens meanwhile.
_RETRY_BACKOFF = Backoff(first=0.1, longest=2.0, factor=4)


class Deposed(Exception):
    """A later operator has taken the ledger over."""


class Arbiter:
    """Owns one GPU's ledger, and a `ReplicaState` for each replica on that GPU.

    Anything that happens only wakes it. `_round` then works everything out again from the last reports, so
    a lost message or a failed write needs no handling of its own. Read `_round` first, and `ledger.py` next.
    """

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
        # Why the GPU is out of service for a fault. Every grant is then zero.
        self.eviction: str | None = None
        self.states: dict[str, ReplicaState] = {}
        # The Lease and its ledger as last written. They are acted on only while `_certain` holds.
        self.lease: Lease | None = None
        self.ledger: Ledger | None = None
        self._certain = False
        # The last round failed, so no turn that needs this GPU can begin.
        self._failing = False
        self._peers = {} if peers is None else peers
        self._started = clock()
        # When each replica that is still booked was removed.
        self._removed_at: dict[str, float] = {}
        self._term: int | None = None
        self._platform = platform
        self._clock = clock
        self._due = asyncio.Event()

    def put_replica(
        self, record: ReplicaRecord, send: Callable[[Order], None], *, sibling: ReplicaState | None = None
    ) -> None:
        """Adds a replica, or updates its record. A new one is expected to be as busy as its `sibling`."""
        state = self.states.setdefault(record.name, ReplicaState(record, send, self._clock(), sibling))
        state.record = record
        self.poke()

    def remove_replica(self, name: str) -> None:
        """Removes a replica. Its booking stays until the platform says that it has ended."""
        if self.states.pop(name, None):
            self._removed_at[name] = self._clock()
        self.poke()

    def hear(self, name: str, report: Report | None) -> None:
        """Takes in a replica's report. None means that its link is down."""
        if state := self.states.get(name):
            state.hear(report, self._clock())
            self.poke()

    def poke(self) -> None:
        """Makes a round due now."""
        self._due.set()

    def doubt(self) -> None:
        """Has the Lease read again, since something else may have changed or deleted it."""
        self._certain = False
        self.poke()

    def usage(self, name: str) -> Usage:
        return self.states[name].history.usage(self._clock()) if name in self.states else Usage()

    def departed(self) -> list[str]:
        """Returns the UIDs of replicas that have been removed, and are still booked."""
        entries = self.ledger.replicas if self.ledger else {}
        return sorted(entry.uid for name, entry in entries.items() if name not in self.states)

    def silent(self) -> list[str]:
        """Returns the replicas to kill, since nothing else will free their bytes for one that waits."""
        reports = [state.report for state in self.states.values() if state.report]
        if not self._certain or not any(report.demand.any and not report.serving for report in reports):
            return []
        limit = self._clock() - SILENCE_SECONDS
        return [name for name, state in self.states.items() if (state.silent_since or math.inf) < limit]

    def unaccounted(self) -> list[str]:
        """Returns the replicas whose bytes have been out of reach for so long that a kill has failed too."""
        entries = self.ledger.replicas if self.ledger and self._certain else {}
        since = {
            name: self.states[name].silent_since
            if name in self.states
            else self._removed_at.get(name, self._started)
            for name, entry in entries.items()
            if entry.booking
        }
        return [
            name for name, when in since.items() if (when or math.inf) < self._clock() - 2 * SILENCE_SECONDS
        ]

    async def run(self, changed: Callable[[Ledger | None], None]) -> None:
        """Runs until cancelled or `Deposed`. After each write it calls `changed` with the earlier ledger."""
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
                await asyncio.sleep(_RETRY_BACKOFF.delay(failures))
                again_at, failures = 0.0, failures + 1
            if self.ledger is not before:
                changed(before)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if again_at == math.inf else again_at - self._clock()):
                    await self._due.wait()

    async def step(self) -> float:
        """Runs one round, and returns when the next is due if nothing happens before."""
        before, failing = (self.ledger, self._failing), True
        try:
            again_at, failing = await self._round(), False
        finally:
            self._failing = failing
            if self.ledger is not before[0] or failing != before[1]:
                for arbiter in self._tied_peers():
                    arbiter.poke()
        return again_at

    async def _round(self) -> float:
        lease, written = await self._own_ledger()
        ledger = self._apply_reports(written)
        if self.eviction:
            targets, again_at = self._plan_eviction(ledger)
        elif any(len(state.record.gpus) > 1 for state in self.states.values()):
            targets, again_at = self._plan_with_peers(ledger)
        else:
            targets, again_at = self._plan_alone(ledger)
        ledger = ledgers.apply_targets(ledger, targets)
        if ledger != written:
            await self._write(self._count_turns(lease, written, ledger), ledger)
        return min(again_at, self._clock() + RESEND_SECONDS) if self._send_grants(ledger) else again_at

    async def _own_ledger(self) -> tuple[Lease, Ledger]:
        """Returns the ledger. If there is any doubt of it, it is first read and taken over again."""
        if self._certain and self.lease and self.ledger:
            holdings = [state.report.holdings.get(self.gpu) for state in self.states.values() if state.report]
            # An engine that is attached to another ledger may know of a newer one than ours.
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
        for state in self.states.values():
            state.target = None
        return lease, ledger

    async def _write(self, lease: Lease, ledger: Ledger) -> Lease:
        self._certain = False
        lease = await self._platform.write(self.gpu, replace(lease, ledger=ledgers.encode(ledger)))
        self.lease, self.ledger, self._certain = lease, ledger, True
        return lease

    def _apply_reports(self, ledger: Ledger) -> Ledger:
        """Returns the ledger with every confirmed release taken in, and without replicas that have ended."""
        for name, state in self.states.items():
            if (report := state.report) and (holding := report.holdings.get(self.gpu)):
                ledger = ledgers.apply_report(ledger, name, state.record.uid, report.incarnation, holding)
        for name, entry in ledger.replicas.items():
            if name not in self.states and self._platform.ended(self.gpu, entry.uid):
                ledger = ledgers.remove_replica(ledger, name)
        self._removed_at = {name: when for name, when in self._removed_at.items() if name in ledger.replicas}
        return msgspec.structs.replace(ledger, capacity=self.capacity)

    def _plan_eviction(self, ledger: Ledger) -> tuple[dict[str, int], float]:
        for state in self.states.values():
            state.target = None
        return dict.fromkeys(ledger.replicas, 0), math.inf

    def _plan_alone(self, ledger: Ledger) -> tuple[dict[str, int], float]:
        snapshot, now = self._snapshot(ledger), self._clock()
        planned = plan(snapshot.capacity, snapshot.replicas, now)
        self._adopt(snapshot, planned, ledger, now)
        return planned.grants, planned.again_at

    def _plan_with_peers(self, ledger: Ledger) -> tuple[dict[str, int], float]:
        """Plans at once for all GPUs that are tied to this one. Each arbiter writes only its own part."""
        arbiters, views = {self.gpu: self}, {self.gpu: LedgerView(ledger, self.states)}
        for peer in self._tied_peers():
            if peer.ledger and not peer.eviction and not peer._failing:
                arbiters[peer.gpu] = peer
                views[peer.gpu] = LedgerView(peer._apply_reports(peer.ledger), peer.states)
        snapshots = {gpu: arbiter._snapshot(views[gpu].ledger) for gpu, arbiter in arbiters.items()}
        records = (state.record for arbiter in arbiters.values() for state in arbiter.states.values())
        multi_gpu = {record.name: record.gpus for record in records if len(record.gpus) > 1}
        now = self._clock()
        plans = plan_together(snapshots, multi_gpu, now)
        for gpu, arbiter in arbiters.items():
            if arbiter._adopt(snapshots[gpu], plans[gpu], views[gpu].ledger, now) and arbiter is not self:
                arbiter.poke()
        return writable(self.gpu, plans[self.gpu].grants, views), plans[self.gpu].again_at

    def _tied_peers(self) -> list["Arbiter"]:
        """Returns the arbiters that share a replica with this one, directly or through one another."""
        group, seen = [self], {self.gpu}
        for arbiter in group:
            for state in arbiter.states.values():
                if len(gpus := state.record.gpus) > 1:
                    group += [self._peers[gpu] for gpu in gpus if gpu not in seen and gpu in self._peers]
                    seen.update(gpus)
        return group[1:]

    def _snapshot(self, ledger: Ledger) -> GpuSnapshot:
        """Returns the policy's input. The bookings of replicas that cannot be reached are not its to plan."""
        room, inputs = ledger.capacity, []
        for name, entry in ledger.replicas.items():
            state, turn_input = self.states.get(name), None
            if state and state.report and state.report.incarnation == entry.incarnation:
                turn_input = state.turn_input(entry.grant if state.target is None else state.target)
            if turn_input:
                inputs.append(turn_input)
            else:
                room -= entry.booking
        if sum(each.grant for each in inputs) > room:
            # The last plan counted on bytes that have since gone out of reach.
            written = ledger.replicas
            inputs = [replace(each, grant=min(each.grant, written[each.name].grant)) for each in inputs]
        return GpuSnapshot(room, inputs)

    def _adopt(self, snapshot: GpuSnapshot, planned: Plan, ledger: Ledger, now: float) -> bool:
        """Makes a plan's grants the replicas' targets. Returns whether that changes any."""
        changed = False
        for replica in snapshot.replicas:
            state, target = self.states[replica.name], planned.grants[replica.name]
            state.plan(replica, target, now)
            if replica.grant < replica.floor <= min(target, ledger.replicas[replica.name].grant):
                state.cancel_pause(now)
            if target != replica.grant:
                changed = True
                why = planned.reasons.get(replica.name, "memory is dealt out anew")
                log.debug("GPU %s: %s is to get %d bytes: %s", self.gpu, replica.name, target, why)
        self._note_causes(snapshot, planned, now)
        return changed

    def _note_causes(self, snapshot: GpuSnapshot, planned: Plan, now: float) -> None:
        """Tells the history of each replica whose requests wait what they are waiting for."""
        holders, waiters = [], []
        for replica in snapshot.replicas:
            state = self.states[replica.name]
            if not replica.busy or state.report is None:
                continue
            if planned.grants[replica.name] < replica.floor:
                waiters.append((state.history, planned.reasons.get(replica.name)))
                continue
            holders.append(state.report)
            if state.history.waiting:
                state.history.blame(cause_in_turn(state.report, replica.floor), now)
        for history, reason in waiters:
            if history.waiting:
                history.blame(cause_before_turn(reason, holders, len(waiters)), now)

    def _count_turns(self, lease: Lease, before: Ledger, after: Ledger) -> Lease:
        """Returns the Lease with its holder and transitions brought up to date, for people to read."""
        for name, entry in after.replicas.items():
            state, earlier = self.states.get(name), before.replicas.get(name)
            footprint = state.report.footprint if state and state.report else None
            had = 0 if earlier is None else earlier.grant if earlier.incarnation else entry.grant
            if had < entry.grant and footprint and had < footprint.serving <= entry.grant:
                lease = replace(lease, holder=name, transitions=lease.transitions + 1)
        return lease

    def _send_grants(self, ledger: Ledger) -> bool:
        """Sends each replica what it has yet to confirm. Returns whether any has something unconfirmed."""
        now, pending = self._clock(), False
        for name, state in self.states.items():
            entry, message = ledger.replicas.get(name), self._unconfirmed(ledger, state)
            if message:
                state.send(message, now)
                pending = True
            owes = entry is not None and (entry.booking > entry.grant or (entry.booking and not state.report))
            state.silent_since = (state.silent_since or now) if owes else None
        return pending

    def _unconfirmed(self, ledger: Ledger, state: ReplicaState) -> Order | None:
        """Returns what the engine lacks: first the name of the ledger to obey, and then its latest grant."""
        record, report = state.record, state.report
        if report is None:
            return None
        holding, entry = report.holdings.get(self.gpu), ledger.replicas.get(record.name)
        if holding is None or holding.ledger != ledger.origin:
            theirs = {gpu: self._peers[gpu].ledger for gpu in record.gpus if gpu in self._peers}
            origins = {gpu: each.origin for gpu, each in (theirs | {self.gpu: ledger}).items() if each}
            return Attach(origins) if len(origins) == len(record.gpus) else None
        if entry and entry.incarnation == report.incarnation and holding.epoch < entry.epoch:
            return Grant(self.gpu, report.incarnation, entry.epoch, entry.grant)
        return None
