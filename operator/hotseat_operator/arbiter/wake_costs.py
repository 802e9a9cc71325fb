"""What a replica's wakes cost, as its reports show."""

from hotseat_engine.contract import Report, State
from hotseat_operator.policy.turns.turn_input import TurnInput


class WakeCosts:
    """Splits a replica's last wake into the start of a worker, and what a pause would make it repeat.

    The policy uses these to plan a start ahead of its deadline, and to make a turn worth its wake.
    """

    def __init__(self) -> None:
        self.wake_seconds = self.start_seconds = 0.0
        self._waking: TurnInput | None = None
        self._awake_at: float | None = None

    def begin(self, waiter: TurnInput) -> None:
        self._waking, self._awake_at = waiter, None

    def hear(self, report: Report, now: float) -> None:
        waking = self._waking
        if waking is None or report.state != State.AWAKE:
            return
        if self._awake_at is None:
            self._awake_at = now
        if not report.serving:
            return
        # The first progress is one request's, and the others may still have lost KV to compute.
        self._waking, resume = None, max(now - self._awake_at, waking.recompute_seconds)
        if not waking.has_worker:
            self.start_seconds = report.wake_seconds
        if report.copy_rate:
            self.wake_seconds = waking.missing / report.copy_rate + resume
        else:
            self.wake_seconds = report.wake_seconds if waking.has_worker else resume
