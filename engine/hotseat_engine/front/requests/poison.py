"""Finds a request that kills every worker that runs it, by running each suspect in steps of its own."""

from dataclasses import dataclass

from hotseat_engine.contract import GPU_FAULT, OUT_OF_MEMORY, Problem

# The reasons of deaths by a signal from outside: a worker was killed, or was stopped for too long.
KILLED, STOPPED = "WorkerKilled", "WorkerStopped"

# A request is isolated after it has been in this many steps in which a worker died.
_SUSPECT_AT = 2
# It is refused after this many more. A kill takes more proof, since it usually comes from outside.
_GUILTY_AT, _GUILTY_OF_KILLS_AT = 2, 6
# This many new tokens clear a suspect. One is not enough, because the first comes from a prefill.
_CLEARING_TOKENS = 4
# GPU faults and running out of memory count against a request only if other requests succeed.
_OF_THE_DEVICE = (GPU_FAULT, OUT_OF_MEMORY)


@dataclass(frozen=True)
class CrashRecord:
    """The worker deaths that one request has been part of since it was last cleared."""

    deaths: int = 0
    # The request is cleared when it reaches this length.
    cleared_at: int = 0
    # How many tokens other requests had made at the first of those deaths.
    others_made: int = 0
    # Whether the request is proven to be poison.
    proven: bool = False
    # Whether the request may explain the last death, so that it is no sign yet of a failing replica.
    explains: bool = False

    def after(self, fault: Problem, length: int, others_made: int, step_end: int = 0) -> "CrashRecord":
        """The record after a worker has died in a step that held the request at this length.

        A pooling request's length is its count of results. Any of its texts up to `step_end` may be at fault.
        """
        before = self if length < self.cleared_at else CrashRecord(others_made=others_made)
        outside = fault.reason in (KILLED, STOPPED)
        deaths = before.deaths + 1
        plausible = fault.reason not in _OF_THE_DEVICE or others_made > before.others_made
        guilty_at = _SUSPECT_AT + (_GUILTY_OF_KILLS_AT if outside else _GUILTY_AT)
        return CrashRecord(
            deaths=deaths,
            cleared_at=step_end or length + (1 if outside else _CLEARING_TOKENS),
            others_made=before.others_made,
            proven=plausible and deaths >= guilty_at and fault.reason != STOPPED,
            # A suspect's first death in isolation counts against the replica, so many suspects fail it.
            explains=plausible and deaths != _SUSPECT_AT + 1,
        )

    @property
    def isolate_until(self) -> int:
        return self.cleared_at if self.deaths >= _SUSPECT_AT else 0
