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
    # A waiter whose prompts take longer than its maxWait is given this share of it for them.
    overlong_prefill_share: float = 0.5
    # A GPU is contended when it has more than this many busy models.
    contended_above: int = 2
    # A wake begins this share of maxWait earlier, because requests go on arriving while it copies.
    margin: float = 0.02
    # This margin applies on a contended GPU, where a wake competes with other copies and prefills.
    contended_margin: float = 0.15
    # On a contended GPU, a prefill is expected to take this many times as long as the last one did.
    contended_slowdown: float = 1.5
    # The queue expects each turn to last this many times its wake.
    turn_length: float = 1.5
    # A long prefill moves a waiter forward in the queue only once its deadline is this near.
    near_deadline_seconds: float = 60.0

    # -- When not all waiters can be on time

    # A waiter is deferred by at most this many times its maxWait.
    max_deferral: float = 10.0
    # A deferred waiter may go first if the pressing turns ahead take at most this share of its maxWait.
    short_queue_share: float = 0.3
    # A worker's start is expected to take this long until it has been measured.
    default_start_seconds: float = 10.0

    # -- When a holder yields

    # A turn lasts at least this many times its wake, so that swapping does not take most of the GPU's time.
    payback: float = 2.0
    # This payback applies while several replicas wait, because long turns would make them all late.
    hurried_payback: float = 0.5
    # A holder keeps its turn this long after its last request, because a client's next often follows at once.
    linger_seconds: float = 0.1
    # It keeps its turn this long if the waiters are batch work, which can afford to sit out longer gaps.
    batch_linger_seconds: float = 1.0
    # A pause discards KV, so a holder is costly to pause if it has over this many times another's tokens.
    costly_ratio: int = 2
    # In that comparison, the other holder counts as having at least this many tokens.
    cheap_tokens: int = 4096
    # A plan stops looking for holders to pause after this many waiters have failed, which bounds its time.
    max_failed_searches: int = 4

    # -- Bursts

    # A burst has at least this many requests.
    burst_requests: int = 16
    # The prefill of a burst takes at least this share of its model's maxWait.
    burst_prefill_share: float = 0.25
    # A neighbour makes way for a burst that is at least this many times as urgent as it is.
    burst_urgency_ratio: int = 8
    # It makes way only if the burst wants more KV than this share of the neighbour's least grant.
    burst_kv_share: float = 0.5
    # A burst keeps a neighbour waiting past its deadline for at most this many times its maxWait.
    burst_delay: int = 4

    # -- Stopping cold workers

    # A worker is cold once it has been idle for this long.
    cold_seconds: float = 1800.0
    # Cold workers may be stopped while the workers' overhead takes more than this share of the GPU.
    overhead_share: float = 0.2
    # They are stopped to avoid a pause only if the waiter lacks at most this share of its least grant.
    stop_share: float = 0.75
    # Once this many replicas have a turn, one more turn is worth fewer slow starts.
    many_holders: int = 3
    # This share then applies in place of `stop_share`.
    many_holders_stop_share: float = 0.2


TUNING = Tuning()
