"""For how long a replica's requests have been without the device."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from hotseat_engine.contract import Footprint
from hotseat_engine.front.requests.journal import AnyEntry


@dataclass(frozen=True)
class Waits:
    """When the replica fell asleep, and when it lost its turn. Each time is None while it has not.

    A replica has a turn while it is awake with KV for its longest request. So it can lose its turn and stay
    awake: the requests ahead of a long one then go on, while the arbiter finds memory for that one.
    """

    asleep_since: float | None
    no_turn_since: float | None
    # The longest request for which the replica had KV when it was last awake, in tokens.
    room: int = 0

    @property
    def awake(self) -> bool:
        return self.asleep_since is None

    @property
    def has_turn(self) -> bool:
        return self.no_turn_since is None

    def after(self, footprint: Footprint, filled: int, entries: Iterable[AnyEntry], now: float) -> "Waits":
        """Takes in a change of the requests, or of the grant that the workers fill."""
        no_turn_since = now if self.has_turn else self.no_turn_since
        if filled < footprint.serving:
            return Waits(now if self.awake else self.asleep_since, no_turn_since, self.room)
        room = footprint.shortened(filled).max_model_len
        fits = room == footprint.max_model_len or max(map(attrgetter("reach"), entries), default=0) <= room
        return Waits(None, None if fits else no_turn_since, room)

    def for_turn(self, entry: AnyEntry, now: float) -> float:
        """The seconds for which the replica has had this request and no turn."""
        return _since(self.no_turn_since, entry, now)

    def longer_than(self, seconds: float, entries: Iterable[AnyEntry], now: float) -> list[AnyEntry]:
        """The requests that have been unable to run for this long. `entries` come oldest first."""
        old = itertools.takewhile(lambda entry: self.for_turn(entry, now) > seconds, entries)
        return [
            entry
            for entry in old
            if entry.reach > self.room or _since(self.asleep_since, entry, now) > seconds
        ]


def _since(time: float | None, entry: AnyEntry, now: float) -> float:
    return 0.0 if time is None else now - max(entry.since, time)
