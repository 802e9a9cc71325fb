"""Whose turn it is on one GPU: from a snapshot of its replicas to the bytes that each should hold."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from hotseat_operator.policy.turns.memory_plan import MemoryPlan
from hotseat_operator.policy.turns.queue import QueueEntry, order_waiters
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.turn_input import BATCH_RATIO, PRIORITY_SECONDS, TurnInput

# A turn lasts at least this many times its wake. While several wait, long turns would make them all late.
PAYBACK, HURRIED_PAYBACK = 2.0, 0.5
# A client that sends one request after another leaves gaps, which are not worth a swap. Batch work can
# afford to sit out longer ones.
LINGER_SECONDS, BATCH_LINGER_SECONDS = 0.1, 1.0
# While workers' overhead takes more than this share of a GPU, those idle for this long may be stopped.
CROWDED_SHARE, COLD_SECONDS = 0.2, 1800.0
# They are stopped to spare a pause if at most this share of a turn's bytes is missing. Once so many models
# have a turn, one more is worth fewer slow starts.
_MOST_STOPPED, _ENOUGH_TURNS, _FEW_STOPPED = 0.75, 3, 0.2
# A burst is a queue whose prefill alone takes this share of maxWait. Models with this many times less at
# stake make way for its KV, if that is more than this share of their turn, for at most this many maxWaits.
_BURST, _SLIGHT, _BURST_KV, BURST_DELAY = 0.25, 8, 0.5, 4
# A pause loses a model its KV. One that has this many times another's is dear beside it, and so few
# tokens are always cheap.
_DEAR, _FEW_TOKENS = 2, 4096
# No more than this many waiters in a plan look in vain for somebody to pause, which bounds its time.
_TRIES = 4


@dataclass(frozen=True)
class Plan:
    grants: dict[str, int]
    # When to plan again if nothing happens before.
    again_at: float
    # Why a replica gets a turn, is paused or waits, by its name.
    reasons: dict[str, Reason]


def plan(capacity: int, contenders: list[TurnInput], now: float) -> Plan:
    return _Round(capacity, contenders, now).plan()


class _Round:
    def __init__(self, capacity: int, contenders: list[TurnInput], now: float) -> None:
        self._capacity = capacity
        self._now = now
        self._again_at = math.inf
        grants: dict[str, int] = {}
        holders, waiters, idle = [], [], []
        # What models that never give way hold for good, and what all other workers hold even asleep.
        self._pinned = self._overhead = 0
        for each in contenders:
            stops = each.terms.stop_after is not None and self._has_come(each.stop_at)
            grant = grants[each.name] = 0 if stops else each.kept
            if each.terms.always_awake and grant >= each.floor:
                self._pinned += each.floor
            elif grant:
                self._overhead += each.footprint.overhead
            if not each.busy:
                idle.append(each)
            elif grant >= each.floor:
                holders.append(each)
            else:
                waiters.append(each)
        # Those that could be paused, the one that loses least first.
        pausable = [each for each in holders if each.has_worker and not each.terms.always_awake]
        pausable.sort(key=lambda each: (each.terms.priority, -each.terms.max_wait, each.demand.tokens))
        self._pausable = {each.name: each for each in pausable}
        bar = _dear_beside(pausable[0]) if pausable else 0
        seats = max(sum(each.demand.tokens <= bar for each in pausable), 1)
        room = capacity - self._pinned
        self._line = order_waiters([each for each in waiters if each.floor <= room], holders, seats, now)
        if lingering := {each.name: each for each in self._lingering(idle, grants)}:
            holders += lingering.values()
            idle = [each for each in idle if each.name not in lingering]
        line = [*(place.waiter for place in self._line), *(each for each in waiters if each.floor > room)]
        self._table = MemoryPlan(capacity, grants, holders, line, idle)
        self._reasons = dict.fromkeys((each.name for each in line), Reason.QUEUED)
        self._burst = _burst(holders)
        self._long_idle = [each for each in self._table.idle if each.since <= now - COLD_SECONDS]

    def plan(self) -> Plan:
        table, tries = self._table, _TRIES
        self._make_way()
        # What the largest waiter needs that is due, and has yet to get its turn.
        promised = 0
        for place in self._line:
            waiter = place.waiter
            asleep = table.asleep(waiter)
            need = waiter.floor - asleep
            # Nobody behind such a waiter may start a turn that it would have to sit out too.
            if promised and self._excess(promised + need) > 0:
                continue
            # One that has to pause somebody takes no KV from the burst, and keeps its own maxWait.
            fits = need <= (spare := table.spare)
            if fits and self._in_the_way(waiter, need) and not self._has_come(_held_until(waiter)):
                continue
            if not fits and tries:
                fits = self._make_room(place, need)
                tries -= not fits
            if fits:
                self._overhead += waiter.footprint.overhead - asleep
                self._pinned += waiter.terms.always_awake * (waiter.floor - waiter.footprint.overhead)
                paused = Reason.PAUSED_FOR_WAITER in self._reasons.values() and need > spare
                self._reasons[waiter.name] = Reason.AFTER_PAUSE if paused else Reason.FITS
                table.start(waiter)
            elif self._has_come(place.due):
                promised = max(promised, need)
        self._deal_kv()
        return Plan(table.grants, self._again_at, self._reasons)

    def _make_way(self) -> None:
        """Pauses those that hold the memory for which a burst of another's requests is queueing."""
        for each in list(self._pausable.values()) if self._burst else ():
            paid = (
                math.inf if each.serving_since is None else each.serving_since + PAYBACK * each.wake_seconds
            )
            if self._in_the_way(each, 0) and self._has_come(paid):
                self._table.pause(self._pausable.pop(each.name))
                self._reasons[each.name] = Reason.PAUSED_FOR_BURST

    def _in_the_way(self, other: TurnInput, need: int) -> bool:
        """Whether the burst would lack KV beside a far slighter model that takes this much more."""
        burst = self._burst
        if burst is None or burst.name not in self._table.holders:
            return False
        kv = burst.wanted - burst.floor
        slight = other.weight * _SLIGHT <= burst.weight and other.terms.priority <= burst.terms.priority
        return slight and kv > max(self._table.spare - need, _BURST_KV * other.floor)

    def _has_come(self, time: float) -> bool:
        """If it has not, the plan is made again then."""
        if self._now < time < self._again_at:
            self._again_at = time
        return time <= self._now

    def _excess(self, need: int) -> int:
        """By how much sleepers' overhead would keep this many bytes out, even if all were paused."""
        return need + self._pinned + self._overhead - self._capacity

    def _lingering(self, idle: list[TurnInput], grants: dict[str, int]) -> Iterable[TurnInput]:
        """Those that have only just finished, and keep their turn a moment from any that were waiting."""
        if not self._line:
            return
        newest = max(place.waiter.since for place in self._line)
        shortest = min(place.waiter.terms.max_wait for place in self._line)
        for each in idle:
            if each.serving_since is None or grants[each.name] < each.floor:
                continue
            batch = shortest >= BATCH_RATIO * each.terms.max_wait
            # A request that came as this one's ended is a client changing models, and is not held up.
            if batch or each.since > newest + LINGER_SECONDS:
                until = each.since + (BATCH_LINGER_SECONDS if batch else LINGER_SECONDS)
                if not self._has_come(min(until, self._line[0].due)):
                    yield each

    def _make_room(self, place: QueueEntry, need: int) -> bool:
        """Stops and pauses as few as will let a waiter start, or none if that cannot be done now."""
        table, waiter = self._table, place.waiter
        short, excess = need - table.spare, self._excess(need)
        stops = _enough(table.sleepers(besides=waiter), excess) if excess > 0 else []
        # Each stop costs somebody a slow start one day, so a whole turn's worth of them is too many.
        few = short <= waiter.floor * (_MOST_STOPPED if len(table.holders) < _ENOUGH_TURNS else _FEW_STOPPED)
        if self._long_idle and len(self._line) > 1 and place.due <= self._now and few:
            cold = self._cold(waiter, short)
            stops = cold if _overhead(cold) >= max(short, excess) else stops
        freed = _overhead(stops)
        short, excess = short - freed, excess - freed
        pauses = []
        for holder in self._yielding(place, short, stopping=excess > 0) if short > 0 else ():
            pauses.append(holder)
            short -= holder.floor - holder.footprint.overhead
            if excess > 0:
                stops.append(holder)
                short, excess = short - holder.footprint.overhead, excess - holder.footprint.overhead
            if short <= 0:
                break
        if short > 0:
            return False
        for each in pauses:
            table.pause(self._pausable.pop(each.name))
            self._reasons[each.name] = Reason.PAUSED_FOR_WAITER
        self._stop(stops)
        return True

    def _yielding(self, place: QueueEntry, short: int, *, stopping: bool) -> Iterable[TurnInput]:
        """The busy replicas that may be paused for a waiter now."""
        waiter, payback = place.waiter, PAYBACK if len(self._line) == 1 else HURRIED_PAYBACK
        rank, starving_at = waiter.rank, waiter.starving_at
        late, dear = max(place.deadline, self._now), math.inf
        for each in self._pausable.values():
            terms = each.terms
            # This is `outranks_at`, with the waiter's part worked out once.
            time = min(rank - terms.max_wait + terms.priority * PRIORITY_SECONDS, starving_at)
            if short > 0 and time <= late:
                short -= each.floor - each.footprint.overhead
                dear = _dear_beside(each) if short <= 0 else dear
            elif each.demand.tokens > dear:
                # The waiter had better be a little late, for a cheaper one's turn to end.
                time = max(time, place.deadline + waiter.terms.max_wait)
            if each.serving_since is None:
                continue
            batch = terms.max_wait >= BATCH_RATIO * waiter.terms.max_wait
            time = time if batch else max(time, place.due)
            # It cannot be paused now, and the plan is made again before it could.
            if time >= self._again_at:
                continue
            cost = max(each.wake_seconds, each.start_seconds) if stopping else each.wake_seconds
            # However hurried, a turn outlasts its prefill, or the next would only compute the same again.
            prefill = min(each.resume_seconds * each.demand.tokens, cost)
            paid = each.serving_since + max(payback * cost, PAYBACK * prefill)
            if self._has_come(max(time, min(place.due, paid) if batch else paid)):
                yield each

    def _deal_kv(self) -> None:
        table = self._table
        working = [each for each in table.holders.values() if each.demand.requests]
        table.deal_kv(working)
        for each in working if self._long_idle else ():
            # Demand is rounded up to a power of two, so it is below half of it that requests surely queue.
            short = (each.wanted - each.floor) // 2 + each.floor - table.grants[each.name]
            if short > 0 and (cold := self._cold(each, short)):
                self._stop(cold)
                table.deal_kv(working)
                return

    def _cold(self, taker: TurnInput, size: int) -> list[TurnInput]:
        """The coldest workers that may be stopped for this many bytes. They may hold fewer."""
        crowding = self._overhead - CROWDED_SHARE * self._capacity
        if crowding <= 0:
            return []
        terms, grants = taker.terms, self._table.grants
        cold = (
            each
            for each in self._long_idle
            if grants[each.name] and each.terms.priority <= terms.priority
            if not taker.is_batch_beside(each)
        )
        return _enough(cold, min(size, crowding))

    def _stop(self, sleepers: list[TurnInput]) -> None:
        for each in sleepers:
            self._table.stop(each)
            self._overhead -= each.footprint.overhead


def _burst(holders: list[TurnInput]) -> TurnInput | None:
    """The busiest model, if it has a burst of requests."""
    top = max(holders, key=attrgetter("weight"), default=None)
    if top and top.demand.requests >= 2 * _SLIGHT:
        return top if top.resume_seconds * top.demand.tokens >= _BURST * top.terms.max_wait else None
    return None


def _held_until(waiter: TurnInput) -> float:
    return min(waiter.deadline + BURST_DELAY * waiter.terms.max_wait, waiter.starving_at)


def _dear_beside(cheap: TurnInput) -> int:
    return _DEAR * max(cheap.demand.tokens, _FEW_TOKENS)


def _overhead(sleepers: list[TurnInput]) -> int:
    return sum(each.footprint.overhead for each in sleepers) if sleepers else 0


def _enough(sleepers: Iterable[TurnInput], size: float) -> list[TurnInput]:
    """The first few, whose workers hold this much."""
    chosen = []
    for each in sleepers:
        chosen.append(each)
        if (size := size - each.footprint.overhead) <= 0:
            break
    return chosen
