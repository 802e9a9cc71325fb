"""One GPU's bytes while a plan is being made, and the order in which they are taken. It knows no clock."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from hotseat_operator.policy.turns.turn_input import TurnInput, Work, used

# An offer is a replica, and the level down to which its grant may be cut.
Offer = tuple[TurnInput, int]
_COLDNESS = attrgetter("terms.priority", "warmth", "since")


class MemoryPlan:
    """Owns the grants of one plan, which changes them through the public methods, in their order here.

    The bytes that can be taken without a pause stand in four lists of offers, from the cheapest to the most
    costly. Totals are kept up to date as grants change, and a spent offer is dropped, so that a plan takes
    linear time. `start` shows the order in which the lists are used.
    """

    def __init__(
        self,
        capacity: int,
        grants: dict[str, int],
        holders: list[TurnInput],
        waiters: list[TurnInput],
        idle: list[TurnInput],
    ) -> None:
        """`holders` keep their turns unless they are paused. `waiters` come in the order of the queue."""
        self.capacity = capacity
        self.grants = grants
        self.holders = {holder.name: holder for holder in holders}
        # The idle replicas, the coldest first.
        self.idle = sorted(idle, key=_COLDNESS)
        # The bytes that the workers hold even when asleep, alwaysAwake replicas aside.
        self.overhead = 0
        self._waiters = waiters
        self._free = capacity - sum(grants.values())
        # The least grants of the alwaysAwake replicas, which are never taken.
        self._pinned = 0
        # The bytes held above the holders' floors, and above the other replicas' overhead.
        self._reclaimable = 0

        self._unneeded_kv: deque[Offer] = deque()
        self._idle_weights: deque[Offer] = deque()
        self._waiting_weights: deque[Offer] = deque()
        self._busy_kv: deque[Offer] = deque()
        for holder in holders:
            if holder.terms.always_awake:
                self._pinned += holder.floor
            else:
                self.overhead += holder.footprint.overhead
            if (kv := grants[holder.name] - holder.floor) > 0:
                self._reclaimable += kv
                self._busy_kv.append((holder, holder.floor))
        # The last waiter in the queue will be the last to need its weights, so it offers them first.
        for sleepers, offers in ((self.idle, self._idle_weights), (waiters[::-1], self._waiting_weights)):
            for sleeper in sleepers:
                if grant := grants[sleeper.name]:
                    overhead = sleeper.footprint.overhead
                    self.overhead += overhead
                    if grant > overhead:
                        self._reclaimable += grant - overhead
                        offers.append((sleeper, overhead))
        self._unneeded_kv += [(sleeper, sleeper.floor) for sleeper, _ in self._idle_weights]
        self._unneeded_kv += [(holder, holder.wanted) for holder in holders]
        self._unneeded_kv += [(sleeper, sleeper.dozing) for sleeper, _ in self._idle_weights]

    @property
    def spare(self) -> int:
        """The bytes that a new turn can have with no pause and no stop."""
        return self._free + self._reclaimable

    @property
    def unwanted(self) -> int:
        """The spare bytes that no holder's requests could use."""
        return self.spare - sum(holder.wanted - holder.floor for holder in self.holders.values())

    @property
    def unused(self) -> list[Offer]:
        """The offers that cost no request anything, in the order in which a turn takes them."""
        return [*self._unneeded_kv, *self._idle_weights]

    def need(self, waiter: TurnInput) -> int:
        """The spare bytes that the waiter's turn takes. A waiter with a grant already holds its overhead."""
        return waiter.floor - waiter.footprint.overhead if self.grants[waiter.name] else waiter.floor

    def excess(self, need: int) -> int:
        """The bytes that a turn would still lack if every holder were paused. Only stops can free those."""
        return need + self._pinned + self.overhead - self.capacity

    def sleepers(self, *, besides: TurnInput) -> Iterable[TurnInput]:
        """The replicas that have a worker and no turn, in the order in which they are best stopped."""
        resting = (each for each in chain(self.idle, reversed(self._waiters)) if each is not besides)
        return (each for each in resting if self.grants[each.name] and each.name not in self.holders)

    def resting_weights(self, *, besides: TurnInput) -> int:
        """The bytes of the weights that those sleepers have on the GPU."""
        sleepers = self.sleepers(besides=besides)
        return sum(min(self.grants[each.name], each.dozing) - each.footprint.overhead for each in sleepers)

    def pause(self, holder: TurnInput) -> None:
        """Ends a holder's turn. Its KV comes free, and its weights go on offer."""
        del self.holders[holder.name]
        self._reclaimable += holder.floor - holder.footprint.overhead
        self._set(holder, holder.dozing)
        self._waiting_weights.appendleft((holder, holder.footprint.overhead))

    def withhold(self, waiter: TurnInput) -> None:
        """Takes a waiter's bytes off offer, for the rest of this plan."""
        self._reclaimable -= self.grants[waiter.name] - waiter.footprint.overhead
        self._waiters = [each for each in self._waiters if each is not waiter]
        self._waiting_weights = deque(offer for offer in self._waiting_weights if offer[0] is not waiter)

    def stop(self, sleeper: TurnInput) -> None:
        """Stops the worker of a replica that has a grant and no turn, which frees its overhead too."""
        self._reclaimable += sleeper.footprint.overhead
        self.overhead -= sleeper.footprint.overhead
        self._set(sleeper, 0)

    def start(self, waiter: TurnInput) -> None:
        """Gives a turn to a waiter whose need is spare. It takes only the missing bytes, and the cheapest."""
        need, overhead = self.need(waiter), waiter.footprint.overhead
        if not self.grants[waiter.name]:
            self.overhead += overhead
        if waiter.terms.always_awake:
            self._pinned += waiter.floor - overhead
        self._reclaimable -= need
        self.holders[waiter.name] = waiter
        self._set(waiter, waiter.floor)
        for offers in (self._unneeded_kv, self._idle_weights, self._waiting_weights, self._busy_kv):
            if offers and self._free < 0:
                self._reclaim(0, offers)

    def share_kv(self, working: list[TurnInput]) -> None:
        """Gives the holders that have requests the KV that those need, as far as it can."""
        grants = self.grants
        # Holders whose requests need more KV first get the memory that no request is using.
        lacking = [holder for holder in working if grants[holder.name] < holder.wanted]
        for offers in (self._unneeded_kv, self._idle_weights, self._waiting_weights):
            for holder in lacking:
                if not offers:
                    break
                self._grow(holder, holder.wanted, offers)
        if lacking := [holder for holder in lacking if grants[holder.name] < holder.wanted]:
            self._even_out_kv(working, lacking)

    def take_from_deferred(self, working: list[TurnInput]) -> None:
        """Gives these holders, as far as they lack KV, what those with only deferred lines have."""
        deferred = (holder for holder in self.holders.values() if holder.work == Work.DEFERRED_LINES)
        if offers := deque((holder, holder.floor) for holder in deferred):
            for holder in working:
                self._grow(holder, holder.wanted, offers)

    def refill(self, taker: TurnInput, goal: int, least: int, offers: list[Offer]) -> None:
        """Raises a grant towards the goal from free memory and these offers, by `least` or not at all."""
        # A giver's later offers go lower than its earlier ones.
        levels = {giver.name: level for giver, level in offers}
        on_offer = sum(max(self.grants[name] - level, 0) for name, level in levels.items())
        if min(goal - self.grants[taker.name], self._free + on_offer) >= least:
            self._grow(taker, goal, deque(offers))

    def hand_out_rest(self) -> None:
        """Makes the memory that is still free KV of the holders that have requests."""
        grants, working = self.grants, [holder for holder in self.holders.values() if holder.demand.requests]
        for done, holder in enumerate(working):
            if self._free >= holder.footprint.chunk:
                more = self._free // (len(working) - done)
                self._set(holder, used(holder.footprint, min(grants[holder.name] + more, holder.ceiling)))

    def _even_out_kv(self, working: list[TurnInput], lacking: list[TurnInput]) -> None:
        """Raises each holder that lacks KV to an even share, at the cost of the holders that have more."""
        grants = self.grants
        share = sum(grants[holder.name] - holder.floor for holder in working) // len(working)
        above_share = (holder for holder in working if grants[holder.name] > holder.floor + share)
        offers = deque((holder, used(holder.footprint, holder.floor + share)) for holder in above_share)
        for holder in lacking:
            if grants[holder.name] + holder.footprint.chunk <= holder.floor + share:
                self._grow(holder, min(holder.wanted, used(holder.footprint, holder.floor + share)), offers)

    def _grow(self, taker: TurnInput, goal: int, offers: deque[Offer]) -> None:
        """Raises a grant towards the goal, as far as free memory and these offers reach."""
        held = self.grants[taker.name]
        if held < goal:
            self._reclaim(goal - held, offers)
            if self._free > 0:
                self._set(taker, used(taker.footprint, min(goal, held + self._free)))

    def _reclaim(self, size: int, offers: deque[Offer]) -> None:
        """Takes up offers until this many bytes are free, or the offers run out."""
        while offers and self._free < size:
            giver, level = offers[0]
            held = self.grants[giver.name]
            if held <= level or (level < giver.floor and giver.name in self.holders):
                offers.popleft()
                continue
            left = max(held - (size - self._free), level)
            # A replica below its floor has no turn, so it has no use for KV.
            usable = left if left >= giver.floor else min(left, giver.dozing)
            self._set(giver, used(giver.footprint, usable))

    def _set(self, replica: TurnInput, grant: int) -> None:
        rise = grant - self.grants[replica.name]
        self.grants[replica.name] = grant
        self._free -= rise
        self._reclaimable += rise
