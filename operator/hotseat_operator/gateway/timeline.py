"""What each replica has been doing in the last minutes, as far as its model's status has told."""

import time
from collections import deque
from collections.abc import Container
from typing import NamedTuple

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.overview import replica_name

WINDOW_SECONDS = 300
_MAX_PHASES = 1000


class Phase(NamedTuple):
    """A period in which a replica did not change. It lasts until the next phase begins."""

    since: float
    state: str
    has_requests: bool


class Timeline:
    """Owns the recent history that the status page draws. `Directory` feeds it, and /activity reads it."""

    def __init__(self) -> None:
        # A lane is one replica's phases. They are kept by model, and then by replica.
        self._lanes: dict[str, dict[str, deque[Phase]]] = {}

    def note(self, model: ModelDeployment) -> None:
        now, before = time.monotonic(), self._lanes.get(model.key, {})
        lanes = self._lanes[model.key] = {}
        for replica in model.status.replicas:
            name = replica_name(model.metadata.namespace, replica)
            lane = lanes[name] = before.get(name, deque(maxlen=_MAX_PHASES))
            phase = Phase(now, replica.state, replica.requests > 0)
            if not lane or lane[-1][1:] != phase[1:]:
                lane.append(phase)
            _trim(lane, now)

    def forget(self, key: str) -> None:
        self._lanes.pop(key, None)

    def lanes(self, reach: Container[str]) -> dict[str, list[tuple[float, str, bool]]]:
        """Each replica's phases, oldest first. Times are ages, so that no two clocks are compared."""
        now = time.monotonic()
        return {
            name: [
                (round(now - phase.since, 2), phase.state, phase.has_requests) for phase in _trim(lane, now)
            ]
            for key, lanes in self._lanes.items()
            if key.partition("/")[0] in reach
            for name, lane in lanes.items()
        }


def _trim(lane: deque[Phase], now: float) -> deque[Phase]:
    while len(lane) > 1 and lane[1].since < now - WINDOW_SECONDS:
        lane.popleft()
    return lane
