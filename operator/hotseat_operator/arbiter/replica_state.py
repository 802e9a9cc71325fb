"""What an arbiter remembers of one replica: its last report, its clocks and its planned grant."""

import math
from collections.abc import Callable

from hotseat_engine.contract import OUT_OF_MEMORY, Order, Report, State
from hotseat_operator.arbiter.history import History
from hotseat_operator.arbiter.platform import Member
from hotseat_operator.arbiter.wake_costs import WakeCosts
from hotseat_operator.policy.turns.turn_input import TurnInput

RESEND_SECONDS = 1.0
_WITH_WORKER = {State.LOADING, State.AWAKE, State.DOZING, State.ASLEEP}


class ReplicaState:
    def __init__(
        self, member: Member, send: Callable[[Order], None], now: float, after: "ReplicaState | None" = None
    ) -> None:
        self.member = member
        # None while it cannot be reached.
        self.report: Report | None = None
        # The last plan's grant, which the ledger follows as room allows. None: whatever the ledger says.
        self.target: int | None = None
        # Since when it has been unreachable, or has owed a confirmation.
        self.silent_since: float | None = None
        self.history: History = History(now, after.history if after else None)
        self._wakes = WakeCosts()
        # Kept until something that it is made of changes, since every plan asks for it.
        self._contender: TurnInput | None = None
        self._send = send
        self._sent: tuple[Order | None, float] = (None, -math.inf)
        self._since = now
        self._turn_ended = -math.inf
        self._crashed = False
        self._serving_since: float | None = None

    def hear(self, report: Report | None, now: float) -> None:
        before, self.report, self._contender = self.report, report, None
        self.history.hear(report, self.member.terms.max_wait, now)
        if report is None or before is None or before.incarnation != report.incarnation:
            self.target, self._sent = None, (None, -math.inf)
        if report is None:
            return
        self._wakes.hear(report, now)
        if report.demand.requests:
            self._since = now - report.demand.waited
        elif before is None or before.demand.requests or before.demand.load != report.demand.load:
            self._since = now
        self._crashed |= before is not None and report.crashes[-1:] != before.crashes[-1:]
        # A turn that has met a crash, or a lack of memory, may never bear fruit, so nobody waits for that.
        futile = self._crashed or (report.problem and report.problem.reason == OUT_OF_MEMORY)
        if not report.serving and not futile:
            self._serving_since = None
        elif self._serving_since is None:
            self._serving_since = now

    def contender(self, grant: int) -> TurnInput | None:
        """None until its engine is known well enough to plan for."""
        report, known = self.report, self._contender
        if known and known.grant == grant and known.terms is self.member.terms:
            return known
        if report is None or report.footprint is None:
            return None
        self._contender = TurnInput(
            name=self.member.name,
            footprint=report.footprint,
            terms=self.member.terms,
            grant=grant,
            demand=report.demand,
            has_worker=report.state in _WITH_WORKER,
            since=max(self._since, self._turn_ended) if report.demand.any else self._since,
            serving_since=self._serving_since,
            wake_seconds=self._wakes.wake_seconds,
            copy_rate=report.copy_rate,
            resume_seconds=self._wakes.resume_seconds,
            start_seconds=self._wakes.start_seconds,
            warmth=self.history.warmth,
        )
        return self._contender

    def plan(self, contender: TurnInput, target: int, now: float) -> None:
        if contender.grant < contender.floor:
            if self._crashed or self._serving_since is not None:
                self._crashed, self._serving_since, self._contender = False, None, None
            if target >= contender.floor:
                self._wakes.begin(contender)
        elif target < contender.floor:
            self._turn_ended, self._contender = now, None
        self.target = target

    def carry_on(self, now: float) -> None:
        """Its pause was called off before it was written, so no report will say that it serves again."""
        if self.report and self.report.serving:
            self._serving_since, self._contender = now, None

    def tell(self, order: Order, now: float) -> None:
        """Sends an order, unless the same one has only just gone."""
        if order != self._sent[0] or now >= self._sent[1] + RESEND_SECONDS:
            self._sent = (order, now)
            self._send(order)
