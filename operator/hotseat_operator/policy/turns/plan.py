"""Whose turn it is on one GPU: from a snapshot of its replicas to the bytes that each should hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from hotseat_operator.policy.turns.memory_plan import MemoryPlan
from hotseat_operator.policy.turns.queue import QueueEntry, order_waiters
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput
from hotseat_operator.policy.turns.yielding import Claim, is_batch, outranked_at, shortest_turn, yield_time


@dataclass(frozen=True)
class Plan:
    # The bytes that each replica should hold, by its name.
    grants: dict[str, int]
    # When to plan again if nothing happens before.
    again_at: float
    # Why a replica gets a turn, is paused, is stopped or waits, by its name. Other replicas have no entry.
    reasons: dict[str, Reason]


def plan(capacity: int, replicas: list[TurnInput], now: float) -> Plan:
    """Decides the grant of every replica on a GPU.

    It first works out where each replica stands, and then changes the grants in three phases.
    """
    roles = _assign_roles(capacity, replicas, now)
    pausable = _cheapest_to_pause(roles.holders)
    queue = order_waiters(roles.waiters, roles.holders, _concurrent_turns(pausable), now)
    lingering = _lingering(roles, queue, now)

    draft = _Draft(_memory_plan(capacity, roles, queue, lingering), pausable, queue, lingering, now)
    draft.pause_for_burst()
    draft.start_turns()
    draft.share_kv()
    again_at = min([roles.next_stop_at, *lingering.values(), *draft.replan_times])
    return Plan(draft.memory.grants, again_at, roles.reasons | draft.reasons)


class _Roles(msgspec.Struct, frozen=True):
    """Where each replica stands before the plan changes any turn."""

    grants: dict[str, int]
    holders: list[TurnInput]
    waiters: list[TurnInput]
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
    return _Roles(grants, holders, waiters, too_large, idle, next_stop_at, reasons)


def _cheapest_to_pause(holders: list[TurnInput]) -> list[TurnInput]:
    """The holders that can be paused: by lowest priority, then longest maxWait, then least KV."""
    pausable = [holder for holder in holders if holder.has_worker and not holder.terms.always_awake]
    pausable.sort(key=lambda holder: (holder.terms.priority, -holder.terms.max_wait, holder.demand.tokens))
    return pausable


def _concurrent_turns(pausable: list[TurnInput]) -> int:
    """How many turns the waiters can expect to share: one for each holder that is cheap to pause."""
    if not pausable:
        return 1
    costly_above = _costly_above(pausable[0])
    return len([holder for holder in pausable if holder.demand.tokens <= costly_above])


def _costly_above(cheap: TurnInput) -> int:
    """A holder with more tokens than this is costly to pause, compared with the given one."""
    return TUNING.costly_ratio * max(cheap.demand.tokens, TUNING.cheap_tokens)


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
    waiters = [entry.waiter for entry in queue] + roles.too_large
    return MemoryPlan(capacity, dict(roles.grants), holders, waiters, idle)


class _Draft:
    """A plan while it is being made. Its three public methods are the phases that change grants.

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
        self._burst = _find_burst(memory.holders.values())
        cold_before = now - TUNING.cold_seconds
        self._cold = [replica for replica in memory.idle if replica.since <= cold_before]

    def pause_for_burst(self) -> None:
        """Pauses the low-traffic holders whose memory a burst needs for KV, once they have paid back."""
        if self._burst is None:
            return
        for holder in list(self._pausable.values()):
            if holder.serving_since is None or not self._hinders_burst(holder, need=0):
                continue
            paid_back = holder.serving_since + shortest_turn(holder)
            if paid_back > self._now:
                self.replan_times.append(paid_back)
            else:
                self._pause(holder, Reason.PAUSED_FOR_BURST)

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
                continue
            if need <= memory.spare:
                self._start_in_spare_memory(waiter, need)
                continue
            if not searches_left:
                self.reasons.setdefault(waiter.name, Reason.QUEUED)
            elif self._start_by_making_room(entry, need):
                continue
            else:
                searches_left -= 1
            if entry.due > self._now:
                self.replan_times.append(entry.due)
            elif need > reserved:
                reserved = need

    def share_kv(self) -> None:
        """Shares out the KV, and stops cold workers for the first holder whose requests still queue."""
        memory = self.memory
        working = [holder for holder in memory.holders.values() if holder.demand.requests]
        memory.share_kv(working)
        if not self._cold:
            return
        for holder in working:
            # Demand is rounded up to a power of two, so requests surely queue only below half of it.
            short = (holder.wanted - holder.floor) // 2 + holder.floor - memory.grants[holder.name]
            if short > 0 and (cold := self._cold_workers(holder, short)):
                self._stop(cold, Reason.STOPPED_FOR_KV)
                memory.share_kv(working)
                return

    def _start_in_spare_memory(self, waiter: TurnInput, need: int) -> None:
        """Starts a waiter that fits, unless a burst needs the same memory for a while."""
        if self._hinders_burst(waiter, need):
            held_until = min(waiter.deadline + TUNING.burst_delay * waiter.terms.max_wait, waiter.starving_at)
            if held_until > self._now:
                self.replan_times.append(held_until)
                self.reasons.setdefault(waiter.name, Reason.BEHIND_BURST)
                return
        self.memory.start(waiter)
        self.reasons[waiter.name] = Reason.FITS

    def _start_by_making_room(self, entry: QueueEntry, need: int) -> bool:
        """Starts a waiter by stopping and pausing as few replicas as it can. False if it has to wait.

        Such a turn takes no KV from a burst, so a burst does not hold it up.
        """
        memory, waiter = self.memory, entry.waiter
        stops = self._sleepers_to_stop(entry, need)
        freed = _overhead_of(stops)
        short, excess = need - memory.spare - freed, memory.excess(need) - freed
        pauses: list[TurnInput] = []
        if short > 0:
            claim = Claim.of(waiter, entry.due, hurried=len(self._queue) > 1, stops_worker=excess > 0)
            choice = _choose_pauses(self._pausable.values(), claim, entry.deadline, short, excess, self._now)
            self.replan_times.append(choice.next_yield_at)
            if not choice.enough:
                lingers = any(until < choice.next_yield_at for until in self._lingering.values())
                self.reasons.setdefault(waiter.name, Reason.HOLDER_LINGERS if lingers else choice.obstacle)
                return False
            pauses, stops = choice.pauses, stops + choice.stops
        for holder in pauses:
            self._pause(holder, Reason.PAUSED_FOR_WAITER)
        self._stop(stops, Reason.STOPPED_FOR_WAITER)
        memory.start(waiter)
        self.reasons[waiter.name] = Reason.AFTER_PAUSE if pauses else Reason.AFTER_STOP
        return True

    def _sleepers_to_stop(self, entry: QueueEntry, need: int) -> list[TurnInput]:
        """Cold workers, if stopping them avoids a pause. Otherwise only the stops that no pause can avoid."""
        memory, waiter = self.memory, entry.waiter
        short, excess = need - memory.spare, memory.excess(need)
        if self._cold and len(self._queue) > 1 and entry.due <= self._now:
            # Each stop costs a model a slow start later, so stops may make up only a part of a turn.
            many = len(memory.holders) >= TUNING.many_holders
            if short <= waiter.floor * (TUNING.many_holders_stop_share if many else TUNING.stop_share):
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

    def _hinders_burst(self, other: TurnInput, need: int) -> bool:
        """True if `other` is a low-traffic model, and the burst would lack KV once it had taken `need`."""
        burst = self._burst
        if burst is None or burst.name not in self.memory.holders:
            return False
        low_traffic = other.urgency * TUNING.burst_urgency_ratio <= burst.urgency
        if not low_traffic or other.terms.priority > burst.terms.priority:
            return False
        kv, kv_left = burst.wanted - burst.floor, self.memory.spare - need
        return kv > max(kv_left, TUNING.burst_kv_share * other.floor)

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
    holders: Iterable[TurnInput], claim: Claim, deadline: float, short: int, excess: int, now: float
) -> _PauseChoice:
    """Takes the first holders that yield now, until they free `short` bytes, `excess` of them by stops."""
    pauses, stops = [], []
    next_yield_at, obstacle = math.inf, Reason.HOLDER_WAKING
    # The waiter's first choice is the cheapest holders that it outranks by its deadline. Once those add up
    # to what it lacks, it would rather be one maxWait late than pause a holder with far more KV.
    first_choice_short, costly_above, latest = short, math.inf, max(deadline, now)
    for holder in holders:
        costly = holder.demand.tokens > costly_above
        if first_choice_short > 0:
            outranked = outranked_at(holder, claim)
            if outranked <= latest:
                first_choice_short -= holder.floor - holder.footprint.overhead
                if first_choice_short <= 0:
                    costly_above = _costly_above(holder)
            elif outranked >= next_yield_at:
                # No holder yields before it is outranked, so this one cannot change the result.
                continue
        if claim.due >= next_yield_at and not is_batch(holder.terms.max_wait, claim.max_wait):
            # Only batch work yields before the waiter is due, so this holder cannot change the result.
            continue
        time, reason = yield_time(holder, claim)
        if costly and time < deadline + claim.max_wait:
            time, reason = deadline + claim.max_wait, Reason.HOLDER_COSTLY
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


def _find_burst(holders: Iterable[TurnInput]) -> TurnInput | None:
    """The most urgent holder, if it has a burst: many requests, whose prefill takes much of its maxWait."""
    top = max(holders, key=attrgetter("urgency"), default=None)
    if top is None or top.demand.requests < TUNING.burst_requests:
        return None
    prefill = top.demand.tokens / top.prefill_rate if top.prefill_rate else 0.0
    return top if prefill >= TUNING.burst_prefill_share * top.terms.max_wait else None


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
