"""Whose turn it is on one GPU: from a snapshot of its replicas to the bytes that each should hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from hotseat_engine.contract import Demand, Footprint
from hotseat_operator.policy.terms import Terms

# A point of priority counts as this much waiting, until the waiter is `starving_at`.
PRIORITY_SECONDS = 5.0
# A load that no request waits for pauses a busy model only after this long.
LOAD_WAIT_SECONDS = 30.0
# A turn lasts at least this many times its wake.
PAYBACK = 2.0
# A pause begins this early, for the step in progress and the two ledger writes.
HANDOVER_SECONDS = 0.1


@dataclass(frozen=True)
class Contender:
    name: str
    footprint: Footprint
    terms: Terms
    # What the last plan gave it.
    grant: int
    demand: Demand
    has_worker: bool
    # When its present wait began, or its idleness if it has no demand.
    since: float
    # When its present turn first bore fruit. None until it has.
    serving_since: float | None
    wake_seconds: float

    @cached_property
    def floor(self) -> int:
        """The least that it gets in a turn."""
        return self.footprint.used(max(self.footprint.minimum, self.terms.min_memory or 0))

    @cached_property
    def ceiling(self) -> int:
        return max(self.footprint.used(self.terms.max_memory or self.footprint.maximum), self.floor)

    @cached_property
    def wanted(self) -> int:
        """Enough for all the requests that it has."""
        return min(max(self.footprint.awake(self.demand.tokens), self.floor), self.ceiling)

    @property
    def busy(self) -> bool:
        return self.demand.any or (self.terms.always_awake and self.has_worker)

    @property
    def deadline(self) -> float:
        patience = self.terms.max_wait
        return self.since + (patience if self.demand.requests else max(patience, LOAD_WAIT_SECONDS))

    @property
    def rank(self) -> float:
        """Lower goes first."""
        return self.deadline - self.terms.priority * PRIORITY_SECONDS

    @property
    def starving_at(self) -> float:
        """From here on it outranks any priority, since it could never age past its timeout."""
        return self.since + self.terms.timeout / 2

    @property
    def due(self) -> float:
        """When its turn must begin, for it to serve by its deadline."""
        return min(self.deadline, self.starving_at) - min(
            self.wake_seconds + HANDOVER_SECONDS, self.terms.max_wait / 2
        )

    def yields_to(self, waiter: "Contender") -> float:
        """The time from which this busy replica may be paused for `waiter`."""
        if self.terms.always_awake or self.serving_since is None:
            return math.inf
        paid = self.serving_since + PAYBACK * self.wake_seconds
        # Paused any sooner, it would outrank the waiter and take the turn straight back.
        outranked = waiter.rank - self.terms.max_wait + self.terms.priority * PRIORITY_SECONDS
        return max(waiter.due, paid, min(outranked, waiter.starving_at))


@dataclass(frozen=True)
class Plan:
    grants: dict[str, int]
    # When to plan again if nothing happens before.
    again_at: float


def plan(capacity: int, contenders: list[Contender], now: float) -> Plan:
    table = _Table(capacity, contenders, now)
    waiters = [each for each in contenders if each.busy and not table.has_turn(each)]
    # The largest waiter that is due, and has yet to get its turn.
    blocked: list[Contender] = []
    for waiter in sorted(waiters, key=lambda each: (each.starving_at > now, each.rank)):
        # Nobody behind such a waiter may start a turn that it would have to sit out too.
        if blocked and not table.could_fit([*blocked, waiter]):
            continue
        if not table.start_turn(waiter) and waiter.due <= now and table.could_fit([waiter]):
            blocked = [max([*blocked, waiter], key=lambda each: each.floor)]
    working = [each for each in contenders if each.demand.requests and table.has_turn(each)]
    for each in working:
        table.grow(each)
    table.share_out(working)
    return Plan(table.grants, table.again_at)


# A replica, and a level down to which it may be asked to give.
_Offer = tuple[Contender, int]


class _Table:
    """The plan while it is being made."""

    def __init__(self, capacity: int, contenders: list[Contender], now: float) -> None:
        self.again_at = math.inf
        self._capacity = capacity
        self._now = now
        # Coldest first: idle before busy, then low priority, then the longest unused.
        self._contenders = sorted(contenders, key=lambda each: (each.busy, each.terms.priority, each.since))
        self._starting: set[str] = set()
        self.grants = {each.name: self._kept(each) for each in contenders}

    @property
    def _free(self) -> int:
        return self._capacity - sum(self.grants.values())

    def has_turn(self, contender: Contender) -> bool:
        return self.grants[contender.name] >= contender.floor

    def could_fit(self, waiters: list[Contender]) -> bool:
        """Whether these could have their turns side by side, once the others have given way."""
        others = [each for each in self._contenders if each not in waiters]
        # For one alone, sleepers' workers would be stopped.
        staying = [each for each in others if each.terms.always_awake or len(waiters) > 1]
        return sum(each.floor for each in waiters) + sum(map(self._least, staying)) <= self._capacity

    def start_turn(self, waiter: Contender) -> bool:
        others = [each for each in self._contenders if each is not waiter]
        working = [each for each in others if self._uses_turn(each)]
        resting = [each for each in others if not self._uses_turn(each)]
        yields = {
            each.name: math.inf if each.name in self._starting else each.yields_to(waiter) for each in working
        }
        paused = [each for each in working if yields[each.name] <= self._now]

        offers = [*self._spare(others), *((each, each.floor) for each in working)]
        offers += [(each, each.footprint.overhead) for each in paused]
        # A stopped worker takes seconds to come back, so one is stopped only if no pause would be enough.
        asleep = sum(self._least(each) for each in others)
        if waiter.floor + asleep > self._capacity:
            offers += [(each, 0) for each in (*resting, *paused)]
        if self._fund(waiter, waiter.floor, offers, exactly=True):
            self._starting.add(waiter.name)
            return True
        self.again_at = min([self.again_at, *(at for at in yields.values() if at > self._now)])
        return False

    def grow(self, contender: Contender) -> None:
        if self.grants[contender.name] < contender.wanted:
            others = [each for each in self._contenders if each is not contender]
            self._fund(contender, contender.wanted, list(self._spare(others)), exactly=False)

    def share_out(self, working: list[Contender]) -> None:
        """Memory that nobody holds becomes KV at once."""
        for done, each in enumerate(working):
            share = max(self._free, 0) // (len(working) - done)
            self.grants[each.name] = each.footprint.used(min(self.grants[each.name] + share, each.ceiling))

    def _uses_turn(self, contender: Contender) -> bool:
        return contender.busy and self.has_turn(contender)

    def _kept(self, contender: Contender) -> int:
        """Its grant, less what it has no use for."""
        if not contender.has_worker and not (contender.busy and contender.grant >= contender.floor):
            return 0
        if not contender.busy and contender.terms.stop_after is not None:
            stop_at = contender.since + contender.terms.stop_after
            if stop_at <= self._now:
                return 0
            self.again_at = min(self.again_at, stop_at)
        return contender.footprint.used(min(contender.grant, contender.ceiling))

    def _least(self, contender: Contender) -> int:
        """What it holds even when it has given way, short of being stopped."""
        least = contender.floor if contender.terms.always_awake else contender.footprint.overhead
        return min(least, self.grants[contender.name])

    def _spare(self, others: list[Contender]) -> Iterator[_Offer]:
        """What can be had without slowing anybody's requests, cheapest first: KV, and then weights."""
        resting = [each for each in others if not self._uses_turn(each)]
        yield from ((each, each.wanted) for each in others)
        yield from ((each, each.footprint.dozing) for each in resting)
        yield from ((each, each.footprint.overhead) for each in resting)

    def _fund(self, taker: Contender, goal: int, offers: list[_Offer], *, exactly: bool) -> bool:
        """Raises a grant to `goal`, taking no more than that needs. If `exactly`, it is all or nothing."""
        grants = dict(self.grants)
        short = goal - grants[taker.name] - self._free
        for giver, level in offers:
            held = grants[giver.name]
            if short > 0 and held > level:
                grants[giver.name] = _settled(giver, max(held - short, level))
                short -= held - grants[giver.name]
        reached = taker.footprint.used(goal - max(short, 0))
        if (exactly and short > 0) or reached <= grants[taker.name]:
            return False
        self.grants = grants | {taker.name: reached}
        return True


def _settled(contender: Contender, grant: int) -> int:
    """The part of `grant` that it can use. Below its floor it has no turn, and so no KV."""
    footprint = contender.footprint
    return footprint.used(grant if grant >= contender.floor else min(grant, footprint.dozing))
