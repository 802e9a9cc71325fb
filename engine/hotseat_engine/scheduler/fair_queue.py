"""The order in which a model's requests are served: keys share it by tokens, and a batch's lines go last.

This is the Virtual Token Counter of Sheng et al., "Fairness in Serving Large Language Models" (OSDI 2024).
Each key counts the tokens that it has been served, and the waiting key with the lowest count goes next.
"""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from hotseat_engine.ipc.messages import Standing

Item = TypeVar("Item", bound=Hashable)

# Once this many of a key's requests have ended while its due lines got nothing, one of those stops yielding.
_PATIENCE = 8


class Rank(NamedTuple):
    """Orders the requests of one share. The lowest goes first."""

    # True for a batch's line, which goes after its own key's interactive requests until it is `overdue`.
    line: bool
    priority: int
    arrival: int


@dataclass(eq=False, slots=True)
class Share(Generic[Item]):
    """One key's requests. Its lines that are not due yet have a `deferred` share of their own."""

    deferred: bool
    served: float = 0.0
    # Those that wait, by their rank, and the count of those that run.
    waiting: list[tuple[Rank, Item]] = field(default_factory=list)
    running: int = 0
    # How many requests have ended since a line was last served, and the one line that ranks as they do.
    passed: int = 0
    overdue: Item | None = None

    def turn(self) -> tuple[bool, float, int, int]:
        """Orders the shares that wait. The lowest goes first."""
        return self.deferred, self.served, self.running, self.waiting[0][0].arrival


@dataclass(eq=False, slots=True)
class Place(Generic[Item]):
    standing: Standing
    rank: Rank
    share: Share[Item]
    waits: bool = True


class FairQueue(Generic[Item]):
    """Owns each key's share, and each request's place in one, from `add` to `remove`.

    A request waits until `start`, and again after `requeue`. It has no clock, and is told the time.
    """

    def __init__(self) -> None:
        self.places: dict[Item, Place[Item]] = {}
        # A share outlives its last request for as long as others wait, so that a pause clears no debt.
        self._shares: dict[tuple[str, bool], Share[Item]] = {}
        self._arrivals = itertools.count()
        # When each deferred line is due, and a time before which none is.
        self._deferred: dict[Item, float] = {}
        self._next_due = math.inf
        self._lines = 0

    @property
    def contended(self) -> bool:
        """Whether the requests differ in more than their priority, so that one may have to pass another."""
        if not self.places:
            return False
        any_share, count = next(iter(self.places.values())).share, len(self.places)
        return len(any_share.waiting) + any_share.running < count or 0 < self._lines < count

    def add(self, item: Item, standing: Standing) -> None:
        line = standing.due is not None
        share = self._share(standing.key, deferred=line)
        self.places[item] = Place(standing, Rank(line, standing.priority, next(self._arrivals)), share)
        self._enqueue(item)
        if standing.due is not None:
            self._deferred[item], self._next_due = standing.due, min(self._next_due, standing.due)
            self._lines += 1

    def remove(self, item: Item) -> None:
        self._leave_share(item)
        self._deferred.pop(item, None)
        place = self.places.pop(item)
        self._lines -= place.rank.line
        if place.share.overdue == item:
            place.share.overdue = None
        elif not place.rank.line:
            self._pass_lines(place.share)

    def start(self, item: Item) -> None:
        self._leave_share(item)
        place = self.places[item]
        place.waits = False
        place.share.running += 1

    def requeue(self, item: Item) -> None:
        """Has a request that has been preempted wait again, at the rank with which it came."""
        self._enqueue(item)
        self.places[item].share.running -= 1

    def charge(self, item: Item, tokens: float) -> None:
        place = self.places[item]
        place.share.served += tokens
        if place.standing.due is not None:
            place.share.passed = 0

    def promote(self, now: float) -> None:
        """Moves the lines that have become due into their keys' own shares."""
        if now < self._next_due:
            return
        for item in [item for item, due in self._deferred.items() if due <= now]:
            del self._deferred[item]
            self._leave_share(item)
            place = self.places[item]
            place.share = self._share(place.standing.key, deferred=False)
            if place.waits:
                self._enqueue(item)
            else:
                self._lift(place.share)
                place.share.running += 1
        self._next_due = min(self._deferred.values(), default=math.inf)

    def first(self) -> Item | None:
        share = min(self._backlogged(), key=Share.turn, default=None)
        return share.waiting[0][1] if share else None

    def shares(self) -> list[Share[Item]]:
        """The shares in which requests wait, in the order of their turns."""
        return sorted(self._backlogged(), key=Share.turn)

    def waiting(self) -> Iterator[Item]:
        return (item for share in self.shares() for _, item in share.waiting)

    def _pass_lines(self, share: Share[Item]) -> None:
        """Counts a request that has ended ahead of its key's due lines, so that those cannot starve."""
        first_line = bisect_left(share.waiting, ((True,),))
        if first_line == len(share.waiting) or share.overdue is not None:
            return
        share.passed += 1
        if share.passed >= _PATIENCE:
            rank, line = share.waiting.pop(first_line)
            share.passed, share.overdue, self.places[line].rank = 0, line, rank._replace(line=False)
            insort(share.waiting, (self.places[line].rank, line))
            self._lines -= 1

    def _backlogged(self) -> list[Share[Item]]:
        return [share for share in self._shares.values() if share.waiting]

    def _share(self, key: str, *, deferred: bool) -> Share[Item]:
        return self._shares.setdefault((key, deferred), Share(deferred))

    def _enqueue(self, item: Item) -> None:
        place = self.places[item]
        self._lift(place.share)
        place.waits = True
        insort(place.share.waiting, (place.rank, item))

    def _lift(self, share: Share[Item]) -> None:
        """Raises the count of a share that begins to wait, since a time without requests earns no credit."""
        if share.waiting:
            return
        peers = {name: each for name, each in self._shares.items() if each.deferred == share.deferred}
        if counts := [peer.served for peer in peers.values() if peer.waiting]:
            share.served = max(share.served, min(counts))
            return
        # Nobody has been kept waiting, so nobody is owed anything.
        share.served = max(peer.served for peer in peers.values())
        for name, peer in peers.items():
            if not peer.running and peer is not share:
                del self._shares[name]

    def _leave_share(self, item: Item) -> None:
        place = self.places[item]
        if place.waits:
            del place.share.waiting[bisect_left(place.share.waiting, (place.rank,))]
        else:
            place.share.running -= 1
