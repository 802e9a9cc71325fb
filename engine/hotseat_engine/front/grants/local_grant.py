"""The grant of an engine that runs alone. It is booked before it rises, and released after it falls."""

import asyncio
from collections.abc import Callable

from hotseat_engine.contract import OUT_OF_MEMORY, Problem, State
from hotseat_engine.front.grants.booking_files import BookingFiles
from hotseat_engine.front.workers.state import WorkerPhase
from hotseat_engine.front.workers.supervisor import Supervisor

# Nothing announces that a neighbour has freed memory, so an engine polls: often while it cannot reach its
# goal, and seldom while it only wants more KV.
_WAITING_SECONDS, _GROWING_SECONDS = 0.01, 1.0


class LocalGrant:
    """Moves the grant toward a goal, as far as the other engines' bookings allow.

    It owns the goal, the grant and the timer that polls for memory. `settle` keeps the booking files at the
    larger of the grant and what the workers still hold.
    """

    def __init__(self, files: BookingFiles, supervisor: Supervisor, on_grant: Callable[[int], None]) -> None:
        self.grant = 0
        self.goal = State.AWAKE
        self._files = files
        self._supervisor = supervisor
        self._on_grant = on_grant
        self._why_not_booked: str | None = None
        self._retry: asyncio.TimerHandle | None = None

    @property
    def reached(self) -> bool:
        """True if the workers are in the state that is the goal."""
        workers, (least, _) = self._supervisor.workers, self._wanted()
        if self.goal == State.ASLEEP:
            return workers.held <= self.grant
        loaded = self.grant >= least and not workers.wants_load
        return loaded and workers.state == workers.footprint.state(least)

    @property
    def shortage(self) -> Problem | None:
        """Why the goal is out of reach: a neighbour has booked the memory, or another program holds it."""
        if self._why_not_booked:
            return Problem(OUT_OF_MEMORY, self._why_not_booked, transient=True)
        problem = self._supervisor.workers.problem
        return problem if problem and problem.reason == OUT_OF_MEMORY and not self.reached else None

    def set_goal(self, goal: State) -> None:
        """The goal is `Awake`, `Dozing` or `Asleep`."""
        self.goal = goal
        if self._retry:
            self._retry.cancel()
        self._try_now()

    def settle(self) -> int:
        """Brings the grant and the booking up to date, and returns the grant.

        This runs whenever the workers' state changes, so it touches a file only if it has to.
        """
        files, (least, most) = self._files, self._wanted()
        self.grant = min(self.grant, most)
        if least and self.grant < most and not self._retry:
            self._why_not_booked = files.grow(least, most)
            if not self._why_not_booked:
                self.grant = min(files.booking, most)
        if self.grant >= least:
            self._why_not_booked = None
        # A first load may measure more than it booked. Neighbours must know, whether or not that fits.
        booked = files.set(max(self.grant, self._supervisor.workers.held))
        waiting = self.shortage is not None or not booked
        if (waiting or (least and self.grant < most)) and not self._retry:
            pause = _WAITING_SECONDS if waiting else _GROWING_SECONDS
            self._retry = asyncio.get_running_loop().call_later(pause, self._try_now)
        return self.grant

    def _try_now(self) -> None:
        self._retry = None
        self._on_grant(self.settle())

    def _wanted(self) -> tuple[int, int]:
        """The least grant that meets the goal, and the most that is of use."""
        workers = self._supervisor.workers
        footprint = workers.footprint
        # Neighbours may use the memory while the weights are first read. A restart keeps what it has booked.
        if not workers.prepared and not workers.loaded:
            return 0, 0
        if self.goal == State.ASLEEP:
            return 0, footprint.overhead
        if self.goal == State.AWAKE:
            # No arbiter could make a neighbour give way later, so it wakes only with room for any request.
            return footprint.minimum, min(footprint.maximum, workers.setups[0].largest_grant)
        # A load needs a grant that serves. After it the grant must be less than that, even for a very small
        # model, whose last chunk of weights has room for its KV too.
        loading = workers.wants_load and workers.phase is not WorkerPhase.RESIZING
        dozing = footprint.serving if loading else min(footprint.dozing, footprint.serving - 1)
        return dozing, dozing
