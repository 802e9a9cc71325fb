"""What one GPU's arbiter remembers of one replica."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from hotseat_engine.contract import OUT_OF_MEMORY, Order, Report, State
from hotseat_operator.arbiter.history import History
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.arbiter.wake_costs import WakeCosts
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput

RESEND_SECONDS = 1.0
_WITH_WORKER = {State.LOADING, State.AWAKE, State.DOZING, State.ASLEEP}


class ReplicaState:
    """Owns a replica's last report, its planned grant, and the clocks that the turn rules read.

    `hear` takes a report in, `turn_input` sums it all up for the policy, and `plan` takes the policy's
    answer. `Arbiter` calls them in that order.
    """

    def __init__(
        self,
        record: ReplicaRecord,
        send: Callable[[Order], None],
        now: float,
        sibling: "ReplicaState | None" = None,
    ) -> None:
        self.record = record
        # None while the replica cannot be reached.
        self.report: Report | None = None
        # The last plan's grant, which the ledger follows as room allows. If None, the ledger's grant stands.
        self.target: int | None = None
        # Since when it has been unreachable, or has owed a confirmation.
        self.silent_since: float | None = None
        self.history: History = History(now, sibling.history if sibling else None)
        self._wake_costs = WakeCosts()
        # Every plan asks for this, so it is cached until something that it is made of changes.
        self._turn_input: TurnInput | None = None
        self._send = send
        self._sent: tuple[Order | None, float] = (None, -math.inf)
        self._since = now
        self._turn_ended = self._resized_at = self._asked_at = -math.inf
        self._due_since = math.inf
        # Since when it has had requests without a token, and how much of that counts toward its present wait.
        self._prompts_since: float | None = None
        self._already_waited = 0.0
        self._crashed = False
        self._serving_since: float | None = None

    def hear(self, report: Report | None, now: float) -> None:
        before, self.report, self._turn_input = self.report, report, None
        self.history.hear(report, self.record.terms.max_wait, now)
        if report is None or before is None or before.incarnation != report.incarnation:
            self.target, self._sent = None, (None, -math.inf)
        if report is None:
            return
        self._wake_costs.hear(report, now)
        if report.demand.requests:
            self._since = now - report.demand.waited
        elif before is None or before.demand.requests or before.demand.load != report.demand.load:
            self._since = now
        if report.demand.interactive or (before and before.demand.interactive):
            self._asked_at = now
        self._due_since = min(self._due_since, now) if report.demand.due else math.inf
        if not report.demand.prefill:
            self._prompts_since, self._already_waited = None, 0.0
        elif self._prompts_since is None:
            self._prompts_since = self._since
        self._crashed |= before is not None and report.crashes[-1:] != before.crashes[-1:]
        # After a crash or a lack of memory the turn may never make a token, so it counts as under way.
        futile = self._crashed or (report.problem and report.problem.reason == OUT_OF_MEMORY)
        if not report.serving and not futile:
            self._serving_since = None
        elif self._serving_since is None:
            self._serving_since = now

    def turn_input(self, grant: int) -> TurnInput | None:
        """Returns the replica as the policy sees it, or None until its engine has reported a footprint."""
        report, known = self.report, self._turn_input
        if known and known.grant == grant and known.terms is self.record.terms:
            return known
        if report is None or report.footprint is None:
            return None
        # A load cannot shrink, so a long request that comes meanwhile must not end its turn.
        demand = replace(report.demand, longest=0) if report.state == State.LOADING else report.demand
        since = max(self._since, self._turn_ended) - self._already_waited if demand.any else self._since
        self._turn_input = TurnInput(
            name=self.record.name,
            footprint=report.footprint,
            terms=self.record.terms,
            grant=grant,
            demand=demand,
            has_worker=report.state in _WITH_WORKER,
            since=since,
            serving_since=self._serving_since,
            wake_seconds=self._wake_costs.wake_seconds,
            copy_rate=report.copy_rate,
            prefill_rate=report.prefill_rate,
            step_seconds=report.step_seconds,
            start_seconds=self._wake_costs.start_seconds,
            warmth=self.history.warmth,
            resized_at=self._resized_at,
            asleep=report.state == State.ASLEEP,
            loading=report.state == State.LOADING,
            asked_at=self._asked_at,
            due_since=self._due_since,
        )
        return self._turn_input

    def plan(self, before: TurnInput, target: int, now: float) -> None:
        """Takes a planned grant, and notes whether it begins or ends a turn."""
        if before.grant < before.floor:
            if self._crashed or self._serving_since is not None:
                self._crashed, self._serving_since, self._turn_input = False, None, None
            # A turn that only grows is no wake.
            if target >= before.floor and before.grant < before.footprint.serving:
                self._wake_costs.begin(before)
        elif target < before.floor:
            self._turn_ended, self._turn_input = now, None
            self._already_waited = self._waited_for_first_token(before.terms.max_wait, now)
        if target != before.grant:
            self._resized_at, self._turn_input = now, None
        self.target = target

    def _waited_for_first_token(self, max_wait: float, now: float) -> float:
        """How long the prompts that a pause interrupts have waited already, if they can still be on time."""
        waited = 0.0 if self._prompts_since is None else now - self._prompts_since
        return min(waited, TUNING.overlong_prefill_share * max_wait) if waited < max_wait else 0.0

    def cancel_pause(self, now: float) -> None:
        """Marks the replica as serving again, after a planned pause was cancelled before it was written.

        The engine never heard of the pause, so no report will say that it has resumed.
        """
        if self.report and self.report.serving:
            self._serving_since, self._turn_input = now, None

    def send(self, message: Order, now: float) -> None:
        """Sends a message to the engine, unless the same one has only just been sent."""
        if message != self._sent[0] or now >= self._sent[1] + RESEND_SECONDS:
            self._sent = (message, now)
            self._send(message)
