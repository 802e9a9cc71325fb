"""Says what a waiting replica is waiting for just now. `History` adds that up over a wait."""

from hotseat_engine.contract import Report, State
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.usage import Cause

_WITHOUT_WORKER = (State.PENDING, State.LOADING, State.STOPPED)


def cause_before_turn(reason: Reason | None, holders: list[Report], waiters: int) -> Cause | None:
    """Why a plan gives a waiter no turn. None if it could have one, and is only waiting until it is due."""
    match reason:
        case Reason.NOT_DUE | Reason.HOLDER_LINGERS:
            return None
        case Reason.HOLDER_OUTRANKS:
            return Cause.OUTRANKED
        case Reason.NO_ROOM | Reason.HOLDER_ALWAYS_AWAKE:
            return Cause.NO_ROOM
        case Reason.HOLDER_WAKING | Reason.HOLDER_PAYING_BACK if waiters == 1:
            return _why_turns_are_long(holders)
    return Cause.CROWDED


def cause_in_turn(report: Report, floor: int) -> Cause:
    """Why a waiter does not serve yet, though the plan gives it a turn."""
    if min((holding.grant for holding in report.holdings.values()), default=0) < floor:
        return Cause.HAND_OVER
    if report.state in _WITHOUT_WORKER:
        return Cause.STARTS
    return Cause.LOSES_KV if report.state == State.AWAKE and _outgrows_host(report) else Cause.WAKES


def _why_turns_are_long(holders: list[Report]) -> Cause:
    if any(holder.state in _WITHOUT_WORKER for holder in holders):
        return Cause.NEIGHBOUR_LOADS
    return Cause.NEIGHBOUR_LOSES_KV if any(map(_outgrows_host, holders)) else Cause.NEIGHBOUR_WAKES


def _outgrows_host(report: Report) -> bool:
    """Whether a pause loses KV: of requests that have begun, or of a prompt that is being computed."""
    demand, footprint = report.demand, report.footprint
    prompt = min(demand.prefill, demand.longest)
    fits = not prompt or (footprint is not None and footprint.request_tokens(prompt) <= footprint.host_tokens)
    return demand.recompute > 0 or not fits
