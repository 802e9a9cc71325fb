"""How busy a replica has been lately, and whether it keeps missing its maxWait."""

from dataclasses import dataclass

from hotseat_engine.contract import Problem

# A miss counts for this long.
MISS_SECONDS = 300.0
# A replica or a GPU with this many misses keeps missing maxWait.
MANY_MISSES = 3
# A single wait that has overrun by this much counts as many misses.
_STUCK_SECONDS = 60.0


@dataclass(frozen=True)
class Usage:
    # The share of recent time in which the replica had requests.
    busy: float = 0.0
    # How many of its waits overran maxWait in the last `MISS_SECONDS`, the present one included.
    misses: int = 0
    # By how many seconds the present wait has overrun.
    overdue: float = 0.0
    # For how many seconds the arbiter has known the replica.
    age: float = 0.0
    # The same share as `busy`, over the last minute or so.
    busy_now: float = 0.0

    @property
    def keeps_missing(self) -> bool:
        return self.misses >= MANY_MISSES or self.overdue >= _STUCK_SECONDS


def missing_max_wait(usage: Usage, gpu: str, max_wait: float) -> Problem | None:
    """The problem of a replica that keeps missing maxWait, or None.

    The message holds no count, so that the status need not be written again for every miss.
    """
    if not usage.keeps_missing:
        return None
    message = (
        f"its requests keep waiting for GPU {gpu} longer than its maxWait of {max_wait:g}s. "
        "Add a GPU, raise its priority, or raise maxWait."
    )
    return Problem("MaxWaitMissed", message, transient=True)
