"""Finds a request that kills every worker that runs it, by running the suspects apart."""

from dataclasses import dataclass

from hotseat_engine.contract import GPU_FAULT, OUT_OF_MEMORY, Problem
from hotseat_engine.front.workers.process import KILLED
from hotseat_engine.front.workers.watchdog import STOPPED

# After this many deaths in steps that it was in, a request runs apart.
_SUSPECT_AT = 2
# And after this many more it is given up. A kill comes from outside as a rule, and a stop always.
_GUILTY_AT, _GUILTY_OF_KILLS_AT = 2, 6
# It is cleared by this many tokens. One is not enough: a resumed request's first comes from a prefill.
_CLEARING_TOKENS = 4
# These speak of the device. They are a request's doing only where other requests run well.
_OF_THE_DEVICE = (GPU_FAULT, OUT_OF_MEMORY)


@dataclass(frozen=True)
class CrashRecord:
    deaths: int = 0
    # The length that clears the request.
    cleared_at: int = 0
    # How many tokens other requests had made at the first of those deaths.
    others_made: int = 0
    proven: bool = False
    # The last death is this request's affair, and no reason yet to think that the replica is failing.
    explains: bool = False

    def after(self, fault: Problem, length: int, others_made: int) -> "CrashRecord":
        """A worker has died in a step that held the request, at this length."""
        before = self if length < self.cleared_at else CrashRecord(others_made=others_made)
        outside = fault.reason in (KILLED, STOPPED)
        deaths = before.deaths + 1
        plausible = fault.reason not in _OF_THE_DEVICE or others_made > before.others_made
        guilty_at = _SUSPECT_AT + (_GUILTY_OF_KILLS_AT if outside else _GUILTY_AT)
        return CrashRecord(
            deaths=deaths,
            cleared_at=length + (1 if outside else _CLEARING_TOKENS),
            others_made=before.others_made,
            proven=plausible and deaths >= guilty_at and fault.reason != STOPPED,
            # Each suspect's first death apart counts against the replica, so that a row of them fails it.
            explains=plausible and deaths != _SUSPECT_AT + 1,
        )

    @property
    def isolate_until(self) -> int:
        return self.cleared_at if self.deaths >= _SUSPECT_AT else 0
