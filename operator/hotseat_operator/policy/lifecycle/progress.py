"""Says whether a model has reached its spec, is on its way, or needs a person.

People read that in `status.rollout`, and Flux reads it in the conditions Reconciling and Stalled.
"""

from dataclasses import dataclass
from datetime import datetime

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import RECONCILING, STALLED, Condition, find, stamped, timestamp
from hotseat_operator.api.model_deployment import BLOCKED, COMPLETE, PROGRESSING, STUCK, ModelDeployment
from hotseat_operator.policy.cordon import NO_GPU, NO_GPU_IN_SERVICE, NO_MATCHING_NODE, NODE_DRAINED

# It is the default of a Deployment's progressDeadlineSeconds.
DEADLINE_SECONDS = 600
DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
# A model that waits for a GPU has not failed, any more than a Pod that waits for a node.
_AWAITING_GPU = {NO_GPU, NO_GPU_IN_SERVICE, NO_MATCHING_NODE, NODE_DRAINED}
# These are rightly slow: a download takes what it takes, and a queue is as long as the GPU has models.
_WITHOUT_DEADLINE = {"Loading", "SizingQueued", "UpgradeQueued"}


@dataclass(frozen=True)
class Progress:
    rollout: str
    # Reconciling, Stalled or neither.
    conditions: list[Condition]


def is_observed(model: ModelDeployment, release: str) -> bool:
    """Whether the model's status is about its present spec, under this release."""
    status = model.status
    return (status.observed_generation, status.observed_release) == (model.metadata.generation, release)


def judge(
    model: ModelDeployment,
    release: str,
    cause: Problem | None,
    *,
    under_way: bool,
    changing: bool,
    retrying: bool,
) -> Progress:
    """`cause` is why the model is not as its spec says, and `under_way` whether that passes by itself.

    It is `changing` while it has a working revision other than the present one. It is `retrying` while a
    replica that has failed is being started again, which is no progress.
    """
    if cause is None:
        return Progress(COMPLETE, [])
    generation, failed = model.metadata.generation, STUCK if changing else BLOCKED
    before = model.status.conditions if is_observed(model, release) else []
    earlier = find(before, STALLED)

    def stalled(reason: str, message: str) -> Progress:
        whole = f"{message.rstrip('. ')} (the last working revision is kept)" if changing else message
        return Progress(failed, stamped([Condition.of(STALLED, True, reason, whole)], before, generation))

    if not under_way and cause.reason not in _AWAITING_GPU:
        return stalled(cause.reason, cause.message)
    if earlier and retrying:
        return Progress(failed, [earlier])
    # The deadline counts from when this reason first appeared.
    same = [condition for condition in before if condition.reason == cause.reason]
    (waiting,) = stamped([Condition.of(RECONCILING, True, cause.reason, cause.message)], same, generation)
    late = f"it has said {cause.reason} for over {DEADLINE_SECONDS // 60} minutes"
    overdue = _age(waiting) > DEADLINE_SECONDS or (earlier is not None and earlier.message.startswith(late))
    if overdue and cause.reason not in _WITHOUT_DEADLINE:
        return stalled(DEADLINE_EXCEEDED, f"{late}: {cause.message}")
    return Progress(PROGRESSING if under_way else BLOCKED, [waiting])


def _age(condition: Condition) -> float:
    now = timestamp()
    since = condition.last_transition_time or now
    return (datetime.fromisoformat(now) - datetime.fromisoformat(since)).total_seconds()
