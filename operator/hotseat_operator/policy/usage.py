"""How busy a replica has been lately, and whether and why it keeps missing its maxWait."""

from dataclasses import dataclass
from enum import StrEnum

from hotseat_engine.contract import Problem

# A miss counts for this long.
MISS_SECONDS = 300.0
# A replica or a GPU with this many misses keeps missing maxWait.
MANY_MISSES = 3
# A single wait that has overrun by this much counts as many misses.
_STUCK_SECONDS = 60.0


class Cause(StrEnum):
    """What takes the time in a wait. Each value goes into a condition, and says what to change."""

    CROWDED = "More models need the GPU than can take turns in that time. Add a GPU, or raise maxWait."
    OUTRANKED = "A neighbour with a higher priority goes first. Raise its priority, or add a GPU."
    NO_ROOM = (
        "Neighbours that are alwaysAwake, or that do not answer, leave it no room. "
        "Turn their alwaysAwake off, or add a GPU."
    )
    NEIGHBOUR_LOADS = (
        "A neighbour keeps starting workers, and a start cannot be paused. "
        "See whether that model crashes or has a short stopAfter, or raise maxWait."
    )
    NEIGHBOUR_LOSES_KV = (
        "A neighbour's KV does not fit in its host memory, so its turns are long enough to compute it again. "
        "Raise that model's --kv-offloading-size, or raise maxWait."
    )
    NEIGHBOUR_WAKES = (
        "A neighbour wakes slowly, and its turns are long enough to pay for that. "
        "Give that model sleepLevel 1, or raise maxWait."
    )
    HAND_OVER = (
        "A neighbour is slow to end its step and give up its memory, or the Lease is slow to be written. "
        "Lower that model's --max-num-seqs, or raise maxWait."
    )
    STARTS = (
        "Its worker had stopped or crashed, and a start takes longer. "
        "Raise stopAfter, put fewer models on the GPU, or raise maxWait."
    )
    LOSES_KV = (
        "Its KV does not fit in its host memory, and is computed again after a pause. "
        "Raise --kv-offloading-size, or raise maxWait."
    )
    WAKES = "Its own wake takes too long. Use sleepLevel 1 or a faster GPU, or raise maxWait."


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
    # The commonest cause of those misses.
    cause: Cause = Cause.CROWDED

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
        f"its requests keep waiting for GPU {gpu} longer than its maxWait of {max_wait:g}s. {usage.cause}"
    )
    return Problem("MaxWaitMissed", message, transient=True)
