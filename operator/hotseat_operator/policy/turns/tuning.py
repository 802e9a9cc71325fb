"""Every constant of the turn policy. `hotseat simulate` shows what a change to one does to a trace."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    # -- Who goes first

    # One point of priority counts as this many seconds of waiting.
    priority_seconds: float = 5.0
    # A waiter is starving, and outranks every priority, once it has waited for this share of its timeout.
    starving_share: float = 0.5
    # A load that no request waits for has a deadline at least this far away.
    load_wait_seconds: float = 30.0
    # A model is batch work beside another if its maxWait is at least this many times the other's.
    batch_ratio: float = 20.0

    # -- When a waiter is due

    # A pause begins this much earlier than the holder needs for it, to allow for the two ledger writes.
    handover_seconds: float = 0.1
    # A step may take this share of the shortest maxWait among a replica's neighbours.
    step_share: float = 0.1
    # It may always take this long, since shorter steps would cost a long prompt most of its speed.
    least_step_seconds: float = 0.1
    # A waiter whose prompts take longer than its maxWait is given this share of it for them.
    overlong_prefill_share: float = 0.5
    # A GPU is contended when it has more than this many busy models.
    contended_above: int = 2
    # A wake begins this share of maxWait earlier, because requests go on arriving while it copies.
    margin: float = 0.02
    # This margin applies on a contended GPU, where a wake competes with other copies and prefills.
    contended_margin: float = 0.15

    # -- When not all waiters can be on time

    # A waiter is deferred by at most this many times its maxWait.
    max_deferral: float = 20.0
    # A deferred waiter may go first if the pressing turns ahead take at most this share of its maxWait.
    short_queue_share: float = 0.3
    # A worker's start is expected to take this long until it has been measured.
    default_start_seconds: float = 10.0

    # -- When a holder yields

    # A turn lasts at least this many times its wake, so that swapping does not take most of the GPU's time.
    payback: float = 2.0
    # This payback applies while several replicas wait, because long turns would make them all late.
    hurried_payback: float = 0.5
    # A holder without KV pauses cheaply, so it uses only this share of a waiter's maxWait. The rest is a
    # margin, since a bulk job also keeps the host busy with its texts and its results.
    pooling_share: float = 0.5
    # A holder keeps its turn this long after its last request, because a client's next often follows at once.
    linger_seconds: float = 0.1
    # It keeps its turn this long if the waiters are batch work, which can afford to sit out longer gaps.
    batch_linger_seconds: float = 1.0
    # A plan stops looking for holders to pause after this many waiters have failed, which bounds its time.
    max_failed_searches: int = 4

    # -- The lines of batches

    # Lines that are due wait for a busy neighbour for as long as its maxWait, so at first the two get equal
    # time. That wait has halved once they have been due for this long, and falls no lower than this share.
    behind_seconds: float = 30.0
    least_patience: float = 0.25
    # They give way this share of a waiter's maxWait before it is due, so that a slow step makes it no miss.
    lines_margin: float = 0.25
    # A model whose lines are due keeps its turn this long before another such model gets it.
    lines_turn_seconds: float = 30.0

    # -- Prefetching

    # A sleeper's weights are prefetched once no sleeper's grant has changed for this long.
    quiet_seconds: float = 3.0
    # Less than this share of a model's weights is not worth two writes of the Lease.
    least_prefetch_share: float = 1 / 16

    # -- Stopping cold workers

    # A worker is cold once it has been idle for this long. Its weights are then no longer prefetched.
    cold_seconds: float = 300.0
    # Cold workers may be stopped while the workers' overhead takes more than this share of the GPU.
    overhead_share: float = 0.2


TUNING = Tuning()
