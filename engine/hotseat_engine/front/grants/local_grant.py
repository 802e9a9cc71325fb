"""The grant of an engine run alone: booked in its share before it rises, and released after it falls."""

import asyncio
from collections.abc import Callable

from hotseat_engine.contract import OUT_OF_MEMORY, Problem, State
from hotseat_engine.front.grants.booking_files import BookingFiles
from hotseat_engine.front.workers.supervisor import Supervisor

# Nothing tells of a neighbour's death, so an engine looks again: soon while it waits, and later for more KV.
_WAITING_SECONDS, _GROWING_SECONDS = 0.01, 1.0


class LocalGrant:
    def __init__(
        self, shares: BookingFiles, largest: int, supervisor: Supervisor, changed: Callable[[], None]
    ) -> None:
        self.grant = 0
        self.goal = State.AWAKE
        self._shares = shares
        self._largest = largest
        self._supervisor = supervisor
        self._changed = changed
        self._shortage: str | None = None
        self._retry: asyncio.TimerHandle | None = None

    @property
    def reached(self) -> bool:
        supervisor, (least, _) = self._supervisor, self._wanted()
        if self.goal == State.ASLEEP:
            return supervisor.held <= self.grant
        loaded = self.grant >= least and not supervisor.wants_load
        return loaded and supervisor.state == supervisor.footprint.state(least)

    @property
    def lack(self) -> Problem | None:
        """What keeps it from its goal: a neighbour's share, or a program that has none."""
        if self._shortage:
            return Problem(OUT_OF_MEMORY, self._shortage, transient=True)
        problem = self._supervisor.problem
        return problem if problem and problem.reason == OUT_OF_MEMORY and not self.reached else None

    def aim(self, goal: State) -> None:
        """At `Awake`, `Dozing` or `Asleep`."""
        self.goal = goal
        if self._retry:
            self._retry.cancel()
        self._look_again()

    def settle(self) -> None:
        """Called at every change, so it touches a file only when something has to change."""
        shares, (least, most) = self._shares, self._wanted()
        self.grant = min(self.grant, most)
        if least and self.grant < most and not self._retry:
            self._shortage = shares.grow(least, most)
            if not self._shortage:
                self.grant = min(shares.booking, most)
        if self.grant >= least:
            self._shortage = None
        # A first load may measure more than it booked. Neighbours must know, whether or not that fits.
        booked = shares.set(max(self.grant, self._supervisor.held))
        waiting = self.lack is not None or not booked
        if (waiting or (least and self.grant < most)) and not self._retry:
            pause = _WAITING_SECONDS if waiting else _GROWING_SECONDS
            self._retry = asyncio.get_running_loop().call_later(pause, self._look_again)

    def _look_again(self) -> None:
        self._retry = None
        self._changed()

    def _wanted(self) -> tuple[int, int]:
        """The least grant that meets the goal, and the most that is of use."""
        footprint = self._supervisor.footprint
        if self.goal == State.ASLEEP:
            return 0, footprint.overhead
        if self.goal == State.AWAKE:
            return footprint.minimum, min(footprint.maximum, self._largest)
        # Only a grant that serves can load. A very small model's last chunk of weights holds its KV too.
        dozing = (
            footprint.minimum if self._supervisor.wants_load else min(footprint.dozing, footprint.minimum - 1)
        )
        return dozing, dozing
