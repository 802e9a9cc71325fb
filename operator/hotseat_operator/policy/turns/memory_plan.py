"""One GPU's bytes while a plan is being made, and the order in which they are taken. It knows no clock.

Totals are kept as grants change, and each offer is looked at once, so that a plan takes linear time.
"""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from hotseat_operator.policy.turns.turn_input import TurnInput, used

# A replica, and a level down to which it may be asked to give.
_Offer = tuple[TurnInput, int]
_COLDNESS = attrgetter("terms.priority", "warmth", "since")


class MemoryPlan:
    def __init__(
        self,
        capacity: int,
        grants: dict[str, int],
        holders: list[TurnInput],
        line: list[TurnInput],
        idle: list[TurnInput],
    ) -> None:
        """`holders` have a turn and keep it, and those in `line` wait for one."""
        self.grants = grants
        self.holders = {each.name: each for each in holders}
        self.free = capacity - sum(grants.values())
        self.idle = sorted(idle, key=_COLDNESS)
        self._line = line
        # What is held above holders' floors and the others' overhead.
        self._loose = 0
        self._kv: deque[_Offer] = deque()
        self._idle_weights: deque[_Offer] = deque()
        self._waiting_weights: deque[_Offer] = deque()
        self._busy_kv: deque[_Offer] = deque()
        for each in holders:
            self._loose += grants[each.name] - each.floor
            self._busy_kv.append((each, each.floor))
        # The last in line will be the last to need its weights.
        for resting, offers in ((self.idle, self._idle_weights), (line[::-1], self._waiting_weights)):
            for each in resting:
                if (above := grants[each.name] - each.footprint.overhead) > 0:
                    self._loose += above
                    offers.append((each, each.footprint.overhead))
        self._kv += ((each, each.floor) for each, _ in self._idle_weights)
        self._kv += ((each, each.wanted) for each in holders)
        self._kv += ((each, each.dozing) for each, _ in self._idle_weights)

    @property
    def spare(self) -> int:
        """What a turn can have with no pause and no stop."""
        return self.free + self._loose

    def asleep(self, contender: TurnInput) -> int:
        """What it holds when it has given way, short of being stopped."""
        return min(contender.footprint.overhead, self.grants[contender.name])

    def sleepers(self, *, besides: TurnInput) -> Iterable[TurnInput]:
        """Those that have a worker and no turn, the least missed first."""
        resting = (each for each in chain(self.idle, reversed(self._line)) if each is not besides)
        return (each for each in resting if self.grants[each.name] and each.name not in self.holders)

    def pause(self, holder: TurnInput) -> None:
        del self.holders[holder.name]
        self._loose += holder.floor - holder.footprint.overhead
        self._set(holder, holder.dozing)
        self._waiting_weights.appendleft((holder, holder.footprint.overhead))

    def stop(self, sleeper: TurnInput) -> None:
        self._loose += self.asleep(sleeper)
        self._set(sleeper, 0)

    def start(self, waiter: TurnInput) -> None:
        """Gives a turn to one that lacks nothing, taking only the missing bytes, and the cheapest."""
        self._loose -= waiter.floor - self.asleep(waiter)
        self.holders[waiter.name] = waiter
        self._set(waiter, waiter.floor)
        for offers in (self._kv, self._idle_weights, self._waiting_weights, self._busy_kv):
            if offers and self.free < 0:
                self._gather(0, offers)

    def deal_kv(self, working: list[TurnInput]) -> None:
        """Those whose requests need more KV get what nobody uses, and at least an even share."""
        grants = self.grants
        hungry = [each for each in working if grants[each.name] < each.wanted]
        for offers in (self._kv, self._idle_weights, self._waiting_weights):
            for each in hungry:
                if offers:
                    self._grow(each, each.wanted, offers)
        if hungry := [each for each in hungry if grants[each.name] < each.wanted]:
            share = sum(grants[each.name] - each.floor for each in working) // len(working)
            rich = (each for each in working if grants[each.name] > each.floor + share)
            offers = deque((each, used(each.footprint, each.floor + share)) for each in rich)
            for each in hungry:
                if grants[each.name] + each.footprint.chunk <= each.floor + share:
                    self._grow(each, min(each.wanted, used(each.footprint, each.floor + share)), offers)
        # Memory that nobody holds becomes KV at once.
        for done, each in enumerate(working):
            if self.free >= each.footprint.chunk:
                more = self.free // (len(working) - done)
                self._set(each, used(each.footprint, min(grants[each.name] + more, each.ceiling)))

    def _grow(self, taker: TurnInput, goal: int, offers: deque[_Offer]) -> None:
        held = self.grants[taker.name]
        if held < goal:
            self._gather(goal - held, offers)
            if self.free > 0:
                self._set(taker, used(taker.footprint, min(goal, held + self.free)))

    def _gather(self, size: int, offers: deque[_Offer]) -> None:
        """Takes up offers until this much is free, or they run out."""
        while offers and self.free < size:
            giver, level = offers[0]
            held = self.grants[giver.name]
            if held <= level or (level < giver.floor and giver.name in self.holders):
                offers.popleft()
                continue
            left = max(held - (size - self.free), level)
            # Below its floor it has no turn, and so no KV.
            usable = left if left >= giver.floor else min(left, giver.dozing)
            self._set(giver, used(giver.footprint, usable))

    def _set(self, contender: TurnInput, grant: int) -> None:
        rise = grant - self.grants[contender.name]
        self.grants[contender.name] = grant
        self.free -= rise
        self._loose += rise
