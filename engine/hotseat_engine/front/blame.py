"""Finds a request that kills every worker that runs it, by running the suspects apart."""

from dataclasses import dataclass

from hotseat_engine.contract import GPU_FAULT, Problem
from hotseat_engine.front.process import KILLED
from hotseat_engine.front.watchdog import STOPPED

# After two deaths in steps that it was in, a request runs apart. Two more, and it is given up.
_SUSPECT_AT, _GUILTY_AT = 2, 4
# It is cleared by this many tokens. One is not enough: a resumed request's first comes from a prefill.
_CLEARING_TOKENS = 4


def may_be_a_requests_doing(fault: Problem) -> bool:
    return fault.reason not in (GPU_FAULT, "OutOfMemory")


@dataclass(frozen=True)
class Suspicion:
    deaths: int = 0
    # The length that clears the request.
    cleared_at: int = 0

    def after(self, fault: Problem, length: int) -> "Suspicion":
        """A worker has died in a step that held the request, at this length."""
        deaths = self.deaths if length < self.cleared_at else 0
        # These come from outside as a rule, and then any progress at all clears it.
        tokens = 1 if fault.reason in (KILLED, STOPPED) else _CLEARING_TOKENS
        return Suspicion(deaths + 1, length + tokens)

    @property
    def apart_until(self) -> int:
        return self.cleared_at if self.deaths >= _SUSPECT_AT else 0

    @property
    def proven(self) -> bool:
        return self.deaths >= _GUILTY_AT
