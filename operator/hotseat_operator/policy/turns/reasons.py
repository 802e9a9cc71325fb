"""Why a plan treats a replica as it does."""

from enum import StrEnum


class Reason(StrEnum):
    """Each value is a clause about the replica, ready for a log line."""

    # The replica gets a turn.
    FITS = "it fits without a pause"
    AFTER_STOP = "sleeping workers were stopped for it"
    AFTER_PAUSE = "a busy replica was paused for it"

    # The replica is busy, and loses its turn.
    PAUSED_FOR_WAITER = "a waiter needs its turn"
    PAUSED_FOR_KV = "its lines are not due, and a neighbour's requests need its memory for KV"

    # The replica's worker is stopped.
    STOPPED_WHEN_IDLE = "it has been idle for its stopAfter"
    STOPPED_FOR_WAITER = "a waiter needs the memory that its worker holds"
    STOPPED_FOR_KV = "a neighbour's requests need the memory that its worker holds for KV"

    # The replica waits for a holder. Of several holders, the reason describes the one that yields first.
    NOT_DUE = "it can wait longer and still keep its maxWait"
    HOLDER_WAKING = "a holder has yet to serve in its turn"
    HOLDER_PAYING_BACK = "a holder's turn has yet to pay for its wake"
    HOLDER_OUTRANKS = "a holder's priority or maxWait puts that holder first"
    HOLDER_LINGERS = "a holder has only just finished, and may get another request"
    HOLDER_ALWAYS_AWAKE = "a holder is alwaysAwake"

    # The replica waits for something else.
    IDLE_TIME_ONLY = "its lines are not due, and the GPU is not idle"
    NEIGHBOUR_WOULD_MISS = "a turn for its lines would make a neighbour miss its maxWait"
    QUEUED = "other waiters are ahead of it"
    NO_ROOM = "a GPU that it needs is out of reach, or could not hold it even after every possible pause"
