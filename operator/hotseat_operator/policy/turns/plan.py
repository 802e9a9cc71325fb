"""Whose turn it is on one GPU: from a snapshot of its replicas to the bytes that each should hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from hotseat_operator.policy.turns.memory_plan import MemoryPlan
from hotseat_operator.policy.turns.prefetch import prefetch
from hotseat_operator.policy.turns.queue import QueueEntry, order_waiters
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput, Work
from hotseat_operator.policy.turns.yielding import Claim, is_batch, spared_until, yield_time


@dataclass(frozen=True)
class Plan:
    # The bytes that each replica should hold, by its name.
    grants: dict[str, int]
    # When to plan again if nothing happens before.
    again_at: float
    # Why a replica gets a turn, is paused, is stopped or waits, by its name. Other replicas have no entry.
    reasons: dict[str, Reason]


def plan(capacity: int, replicas: list[TurnInput], now: float, *, prefetches: bool = True) -> Plan:
    """Decides the grant of every replica on a GPU.

    It first works out where each replica stands, and then changes the grants: for turns, for the lines of
    batches, for the KV that requests need, for weights that will be needed next, and last for KV that is only
    cache.
    """
    roles = _assign_roles(capacity, replicas, now)
    queue = order_waiters(roles.waiters, roles.holders, now)
    lingering = _lingering(roles, queue, now)

    memory = _memory_plan(capacity, roles, queue, lingering)
    draft = _Draft(memory, _cheapest_to_pause(roles.holders), queue, lingering, now)
    draft.start_turns()
    draft.start_lines(roles.lines)
    draft.share_kv()
    if prefetches:
        draft.replan_times.append(prefetch(memory, queue, replicas, now))
    memory.hand_out_rest()
    again_at = min([roles.next_stop_at, *lingering.values(), *draft.replan_times])
    return Plan(draft.memory.grants, again_at, roles.reasons | draft.reasons)


class _Roles(msgspec.Struct, frozen=True):
    """Where each replica stands before the plan changes any turn."""

    grants: dict[str, int]
    holders: list[TurnInput]
    waiters: list[TurnInput]
    # These waiters have only lines of batches, so they stay out of the queue. Those that are due come first.
    lines: list[TurnInput]
    # These waiters could not fit beside the alwaysAwake holders, so they stay out of the queue.
    too_large: list[TurnInput]
    idle: list[TurnInput]
    # When the next idle replica reaches its stopAfter.
    next_stop_at: float
    reasons: dict[str, Reason]


def _assign_roles(capacity: int, replicas: list[TurnInput], now: float) -> _Roles:
    """Sorts the replicas into holders, waiters and idle ones, and stops those whose stopAfter has passed."""
    grants, reasons = {}, {}
    holders, waiters, idle = [], [], []
    room, next_stop_at = capacity, math.inf
    for replica in replicas:
        grants[replica.name] = replica.kept
        if not replica.busy:
            idle.append(replica)
        elif replica.kept < replica.floor:
            waiters.append(replica)
        else:
            holders.append(replica)
            if replica.terms.always_awake:
                room -= replica.floor
    for replica in idle:
        if replica.terms.stop_after is None:
            continue
        if (stop_at := replica.since + replica.terms.stop_after) > now:
            next_stop_at = min(next_stop_at, stop_at)
        elif replica.kept:
            grants[replica.name], reasons[replica.name] = 0, Reason.STOPPED_WHEN_IDLE
    if too_large := [waiter for waiter in waiters if waiter.floor > room]:
        waiters = [waiter for waiter in waiters if waiter.floor <= room]
        reasons |= {waiter.name: Reason.NO_ROOM for waiter in too_large}
    if lines := [waiter for waiter in waiters if waiter.work != Work.INTERACTIVE]:
        waiters = [waiter for waiter in waiters if waiter.work == Work.INTERACTIVE]
        lines.sort(key=lambda waiter: (-waiter.work, waiter.since))
    return _Roles(grants, holders, waiters, lines, too_large, idle, next_stop_at, reasons)


def _cheapest_to_pause(holders: list[TurnInput]) -> list[TurnInput]:
    """The holders that can be paused. Lines come first, and then the lowest priority, the longest maxWait,
    the least KV to lose and the longest turn.
    """

    def cost(holder: TurnInput) -> tuple[float, ...]:
        began = math.inf if holder.serving_since is None else holder.serving_since
        return holder.work, holder.terms.priority, -holder.terms.max_wait, holder.demand.recompute, began

    return sorted((each for each in holders if each.has_worker and not each.terms.always_awake), key=cost)


def _lingering(roles: _Roles, queue: list[QueueEntry], now: float) -> dict[str, float]:
    """The idle replicas that keep their turns for a moment longer, each with the time until which it does."""
    if not queue:
        return {}
    finished = [
        replica
        for replica in roles.idle
        if replica.serving_since is not None and roles.grants[replica.name] >= replica.floor
    ]
    if not finished:
        return {}
    # The queue makes one claim, which takes from its waiters whatever ends the lingering soonest.
    claim = msgspec.structs.replace(
        Claim.of(queue[0].waiter, queue[0].due),
        since=max(waiter.since for waiter in roles.waiters),
        max_wait=min(waiter.terms.max_wait for waiter in roles.waiters),
    )
    return {replica.name: until for replica in finished if (until := yield_time(replica, claim)[0]) > now}


def _memory_plan(
    capacity: int, roles: _Roles, queue: list[QueueEntry], lingering: dict[str, float]
) -> MemoryPlan:
    """Lays out the GPU's bytes. A lingering replica counts as a holder, so its turn is not on offer."""
    holders, idle = roles.holders, roles.idle
    if lingering:
        holders = holders + [replica for replica in idle if replica.name in lingering]
        idle = [replica for replica in idle if replica.name not in lingering]
    waiters = [entry.waiter for entry in queue] + roles.lines + roles.too_large
    return MemoryPlan(capacity, dict(roles.grants), holders, waiters, idle)


class _Draft:
    """A plan while it is being made. Its public methods are the phases that change turns.

    It decides which replicas start, pause and stop, and records why. `MemoryPlan` moves the bytes.
    """

    def __init__(
        self,
        memory: MemoryPlan,
        pausable: list[TurnInput],
        queue: list[QueueEntry],
        lingering: dict[str, float],
        now: float,
    ) -> None:
        self.memory = memory
        self.reasons: dict[str, Reason] = {}
        # The future times at which a decision of this plan could come out otherwise.
        self.replan_times: list[float] = []
        self._pausable = {holder.name: holder for holder in pausable}
        self._queue = queue
        self._lingering = lingering
        self._now = now
        cold_before = now - TUNING.cold_seconds
        self._cold = [replica for replica in memory.idle if replica.since <= cold_before]

    def start_turns(self) -> None:
        """Goes down the queue, and gives a turn to each waiter that fits or for which room can be made."""
        memory, searches_left = self.memory, TUNING.max_failed_searches
        # This is the need of the largest waiter so far that is due and got no turn.
        reserved = 0
        for entry in self._queue:
            waiter = entry.waiter
            need = memory.need(waiter)
            if reserved and memory.excess(reserved + need) > 0:
                # The waiter that is due would have to sit out this turn too.
                self.reasons.setdefault(waiter.name, Reason.QUEUED)
                self._leave_running(waiter)
                continue
            if need <= memory.spare:
                self._start(waiter, Reason.FITS)
                continue
            if not searches_left:
                self.reasons.setdefault(waiter.name, Reason.QUEUED)
            elif self._start_by_making_room(waiter, entry.due, entry.deadline):
                continue
            else:
                searches_left -= 1
            self._leave_running(waiter)
            if entry.due > self._now:
                self.replan_times.append(entry.due)
            elif need > reserved:
                reserved = need

    def start_lines(self, waiters: list[TurnInput]) -> None:
        """Gives turns to the waiters that have only lines, in the time that the queue leaves."""
        memory = self.memory
        for waiter in waiters:
            need, due = memory.need(waiter), waiter.work == Work.DUE_LINES
            excess = memory.excess(need)
            stops = _first_to_free(memory.sleepers(besides=waiter), excess) if excess > 0 else []
            # Deferred lines take no KV that a holder's requests could use.
            room = memory.spare if due else memory.unwanted
            fits = need <= room + _overhead_of(stops)
            if not due and (self._unserved or not fits):
                self.reasons[waiter.name] = Reason.IDLE_TIME_ONLY
            elif any(entry.due < self._now + sum(waiter.next_wake) for entry in self._unserved):
                self.reasons[waiter.name] = Reason.QUEUED
            elif not fits:
                self._start_by_making_room(waiter, due=math.inf, deadline=-math.inf)
            elif need > room - memory.resting_weights(besides=waiter) and (
                reason := self._idle_are_spared(waiter, stops)
            ):
                self.reasons[waiter.name] = reason
            else:
                self._stop(stops, Reason.STOPPED_FOR_WAITER)
                self._start(waiter, Reason.AFTER_STOP if stops else Reason.FITS)

    def share_kv(self) -> None:
        """Shares out the KV. If a holder's requests still queue, deferred lines and cold workers give way."""
        memory = self.memory
        working = [holder for holder in memory.holders.values() if holder.demand.requests]
        deferred = [holder for holder in working if holder.work == Work.DEFERRED_LINES]
        working = [holder for holder in working if holder.work != Work.DEFERRED_LINES]
        memory.share_kv(working)
        if deferred:
            self._share_with_deferred(working, deferred)
        for holder in working if self._cold else ():
            if (short := self._short_of_kv(holder)) > 0 and (cold := self._cold_workers(holder, short)):
                self._stop(cold, Reason.STOPPED_FOR_KV)
                memory.share_kv(working)
                return

    @property
    def _unserved(self) -> list[QueueEntry]:
        return [entry for entry in self._queue if entry.waiter.name not in self.memory.holders]

    def _idle_are_spared(self, lines: TurnInput, stops: list[TurnInput]) -> Reason | None:
        """Why these lines may not take idle replicas' weights yet, or None if they may."""
        resting = (idle for idle in self.memory.idle if self.memory.grants[idle.name])
        times = [spared_until(idle, lines, stops=idle in stops) for idle in resting]
        until, reason = max(times, default=(-math.inf, None))
        if until <= self._now:
            return None
        self.replan_times.append(until)
        return reason

    def _share_with_deferred(self, working: list[TurnInput], deferred: list[TurnInput]) -> None:
        """Holders with only deferred lines get the KV that the others leave, or are paused for it."""
        memory = self.memory
        memory.take_from_deferred(working)
        if any(self._short_of_kv(holder) > 0 for holder in working):
            for holder in deferred:
                if holder.name in self._pausable and not holder.loading:
                    self._pause(holder, Reason.PAUSED_FOR_KV)
            memory.share_kv(working)
        elif not self._unserved and not any(self._idle_are_spared(holder, []) for holder in deferred):
            memory.share_kv(deferred)

    def _short_of_kv(self, holder: TurnInput) -> int:
        """Demand is rounded up to a power of two, so requests surely queue only below half of it."""
        return (holder.wanted - holder.floor) // 2 + holder.floor - self.memory.grants[holder.name]

    def _start_by_making_room(self, waiter: TurnInput, due: float, deadline: float) -> bool:
        """Starts a waiter by stopping and pausing as few replicas as it can. False if it has to wait."""
        memory, need = self.memory, self.memory.need(waiter)
        stops = self._sleepers_to_stop(waiter, due, need)
        freed = _overhead_of(stops)
        short, excess = need - memory.spare - freed, memory.excess(need) - freed
        pauses: list[TurnInput] = []
        if short > 0:
            claim = Claim.of(waiter, due, hurried=len(self._queue) > 1, stops_worker=excess > 0)
            choice = _choose_pauses(self._pausable.values(), claim, short, excess, self._now)
            self.replan_times.append(choice.next_yield_at)
            if not choice.enough:
                lingers = any(until < choice.next_yield_at for until in self._lingering.values())
                self.reasons.setdefault(waiter.name, Reason.HOLDER_LINGERS if lingers else choice.obstacle)
                return False
            until = deadline + claim.max_wait
            if waiter.missing and until > self._now and choice.pauses and self._is_copying():
                self.replan_times.append(until)
                self.reasons.setdefault(waiter.name, Reason.HOLDER_WAKING)
                return False
            pauses, stops = choice.pauses, stops + choice.stops
        for holder in pauses:
            self._pause(holder, Reason.PAUSED_FOR_WAITER)
        self._stop(stops, Reason.STOPPED_FOR_WAITER)
        self._start(waiter, Reason.AFTER_PAUSE if pauses else Reason.AFTER_STOP)
        return True

    def _leave_running(self, waiter: TurnInput) -> None:
        """A waiter that has only outgrown its turn still serves, so nobody behind it takes what it has."""
        grant = self.memory.grants[waiter.name]
        if grant > waiter.dozing and grant >= waiter.footprint.serving:
            self.memory.withhold(waiter)

    def _is_copying(self) -> bool:
        """True if a new copy would queue behind those under way, so that a pause for it is too early."""
        waking = (each for each in self.memory.holders.values() if each.asleep and each.copy_rate)
        return sum(each.footprint.weights / each.copy_rate for each in waking) > TUNING.handover_seconds

    def _sleepers_to_stop(self, waiter: TurnInput, due: float, need: int) -> list[TurnInput]:
        """Cold workers, if that makes room for a second turn. Otherwise the stops that no pause can avoid."""
        memory = self.memory
        short, excess = need - memory.spare, memory.excess(need)
        # With two turns, one model computes while the next is copied. A third is not worth any slow start.
        if self._cold and len(memory.holders) < 2 and len(self._queue) > 1 and due <= self._now:
            cold = self._cold_workers(waiter, short)
            if _overhead_of(cold) >= max(short, excess):
                return cold
        return _first_to_free(memory.sleepers(besides=waiter), excess) if excess > 0 else []

    def _cold_workers(self, taker: TurnInput, size: int) -> list[TurnInput]:
        """The coldest workers that may be stopped to give the taker this many bytes. They may hold fewer."""
        memory, terms = self.memory, taker.terms
        above_limit = memory.overhead - TUNING.overhead_share * memory.capacity
        if above_limit <= 0:
            return []
        stoppable = (
            sleeper
            for sleeper in self._cold
            if memory.grants[sleeper.name]
            and sleeper.terms.priority <= terms.priority
            and not is_batch(terms.max_wait, sleeper.terms.max_wait)
        )
        return _first_to_free(stoppable, min(size, above_limit))

    def _start(self, waiter: TurnInput, reason: Reason) -> None:
        self.memory.start(waiter)
        self.reasons[waiter.name] = reason

    def _pause(self, holder: TurnInput, reason: Reason) -> None:
        self.memory.pause(self._pausable.pop(holder.name))
        self.reasons[holder.name] = reason

    def _stop(self, sleepers: list[TurnInput], reason: Reason) -> None:
        for sleeper in sleepers:
            self.memory.stop(sleeper)
            self.reasons[sleeper.name] = reason


class _PauseChoice(msgspec.Struct, frozen=True):
    """The result of one waiter's search for holders to pause."""

    # True if these pauses free all that the waiter lacks. Nobody is paused otherwise.
    enough: bool
    pauses: list[TurnInput]
    # These paused holders have to stop their workers too.
    stops: list[TurnInput]
    # When the first holder that was passed over will yield, and why it does not yield now.
    next_yield_at: float
    obstacle: Reason


def _choose_pauses(
    holders: Iterable[TurnInput], claim: Claim, short: int, excess: int, now: float
) -> _PauseChoice:
    """Takes the first holders that yield now, until they free `short` bytes, `excess` of them by stops."""
    pauses, stops = [], []
    next_yield_at, obstacle = math.inf, Reason.HOLDER_WAKING
    for holder in holders:
        if (
            claim.due >= next_yield_at
            and not claim.lines
            and holder.work == Work.INTERACTIVE
            and holder.footprint.has_kv
            and not is_batch(holder.terms.max_wait, claim.max_wait)
        ):
            # This holder does not yield before the waiter is due, so it cannot change the result.
            continue
        time, reason = yield_time(holder, claim)
        if time > now:
            if time < next_yield_at:
                next_yield_at, obstacle = time, reason
            continue
        pauses.append(holder)
        short -= holder.floor - holder.footprint.overhead
        if excess > 0:
            stops.append(holder)
            short, excess = short - holder.footprint.overhead, excess - holder.footprint.overhead
        if short <= 0:
            break
    return _PauseChoice(short <= 0, pauses, stops, next_yield_at, obstacle)


def _first_to_free(sleepers: Iterable[TurnInput], size: float) -> list[TurnInput]:
    """The first few sleepers whose workers together hold this many bytes, or all if they hold fewer."""
    chosen = []
    for sleeper in sleepers:
        chosen.append(sleeper)
        if (size := size - sleeper.footprint.overhead) <= 0:
            break
    return chosen


def _overhead_of(sleepers: list[TurnInput]) -> int:
    return sum(sleeper.footprint.overhead for sleeper in sleepers) if sleepers else 0
