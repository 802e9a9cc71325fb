"""Why a plan treats a replica as it does."""

from enum import StrEnum


class Reason(StrEnum):
    """Each value is a clause about the replica, ready for a log line."""

    # It gets a turn.
    FITS = "it fits without a pause"
    AFTER_PAUSE = "a busy replica was paused for it"

    # It is paused.
    PAUSED_FOR_WAITER = "a waiter needs its turn"
    PAUSED_FOR_BURST = "a neighbour's burst needs its memory for KV"

    # It waits.
    QUEUED = "other waiters are ahead of it"
