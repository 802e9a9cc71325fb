"""How many replicas a model with `spec.autoscaling` should have, from the requests that it has had.

A replica is added after a few seconds of too many requests, and leaves after `scaleDownAfter` without them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hotseat_operator.api.conditions import holds
from hotseat_operator.api.fields import seconds
from hotseat_operator.api.model_deployment import Autoscaling, Status
from hotseat_operator.policy.lifecycle.status import ReplicaFacts

SAMPLE_SECONDS = 1.0
# Too many requests must show in this many samples in a row, since a burst is over before a replica is ready.
SUSTAINED_SAMPLES = 5
# However short `scaleDownAfter` is, a gateway has this long to bring its held requests to a new replica.
_LEAST_STAY_SECONDS = 3.0


class _Peak(NamedTuple):
    time: float
    requests: int


@dataclass(frozen=True)
class Traffic:
    """What the decision needs of a model's past requests, counted over all its replicas."""

    # The latest samples.
    recent: tuple[int, ...] = ()
    # Each count that no later one has reached, oldest and so highest first.
    peaks: tuple[_Peak, ...] = ()

    @classmethod
    def assumed(cls, terms: Autoscaling, replicas: int, now: float) -> "Traffic":
        """Where the past is not known, as for a new leader, each replica counts as needed until now."""
        return cls().needing(terms, replicas * terms.target_requests, now)

    def needing(self, terms: Autoscaling, requests: int, now: float) -> "Traffic":
        """Notes requests that keep replicas, or bring the first, but add no further one."""
        kept = (peak for peak in self.peaks if peak.requests > requests and _counts(terms, peak, now))
        return replace(self, peaks=(*kept, _Peak(now, requests)))

    def sampled(self, terms: Autoscaling, requests: int, now: float) -> "Traffic":
        """Notes the most requests that the model has had at once since the last sample."""
        recent = (*self.recent, requests)[-SUSTAINED_SAMPLES:]
        return replace(self.needing(terms, requests, now), recent=recent)


def _counts(terms: Autoscaling, peak: _Peak, now: float) -> bool:
    return now - peak.time < max(seconds(terms.scale_down_after), _LEAST_STAY_SECONDS)


def wanted_replicas(terms: Autoscaling, current: int, traffic: Traffic, now: float) -> int:
    """Returns the replicas that the traffic calls for, whether or not the pool has a use for so many."""
    highest = max((peak.requests for peak in traffic.peaks if _counts(terms, peak, now)), default=0)
    sustained = min(traffic.recent) if len(traffic.recent) == SUSTAINED_SAMPLES else 0
    kept = min(math.ceil(highest / terms.target_requests), max(current, 1))
    wanted = max(kept, math.ceil(sustained / terms.target_requests), terms.min_replicas)
    return min(wanted, terms.most_replicas)


def least_replicas(terms: Autoscaling) -> int:
    """A model that is in use gets this many, however crowded the pool is."""
    return max(terms.min_replicas, 1)


def useful_replicas(
    terms: Autoscaling, current: int, wanted: int, replicas: Sequence[ReplicaFacts], places: int
) -> int:
    """Lowers `wanted` to the replicas that there are, and the `places` where another would shorten waits."""
    if sum(replica.ready for replica in replicas) < current:
        # Requests pile up while a replica starts, which says nothing of how many are needed after that.
        wanted = min(wanted, current)
    staying = min(sum(not replica.closed_gpu for replica in replicas), current)
    return max(min(wanted, staying + places), min(wanted, least_replicas(terms)), terms.min_replicas)


def is_starting(status: Status) -> bool:
    """Whether requests may be waiting at a gateway, where no replica's report counts them.

    A replica that cannot start stays too, so that the status keeps its cause.
    """
    unready = bool(status.replicas) and not holds(status.conditions, "Ready")
    return unready or holds(status.conditions, "Progressing")
