"""Each agent's Lease, which says that the agent is alive, and whether it can read its node's GPUs."""

import time

from hotseat_operator.health.devices import Census
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.runtime.client import Object, lease_time

ROLE = "agent"


def heartbeat(
    namespace: str, node: str, fault: str | None, owners: list[Object], census: Census | None = None
) -> Object:
    counts = {labels.LISTED_GPUS: str(census.listed), labels.SPLIT_GPUS: str(census.split)} if census else {}
    metadata = {
        "namespace": namespace,
        "name": f"agent.{node}"[:253].rstrip("-."),
        "labels": {labels.ROLE: ROLE},
        "annotations": {labels.NODE: node, labels.NODE_FAULT: fault or ""} | counts,
        "ownerReferences": owners,
    }
    return {"metadata": metadata, "spec": {"holderIdentity": node, "renewTime": lease_time()}}


def census_of(lease: Object) -> Census | None:
    counts = [labels.annotation(lease, name) for name in (labels.LISTED_GPUS, labels.SPLIT_GPUS)]
    return Census(*map(int, counts)) if all(map(str.isdecimal, counts)) else None


class Heartbeats:
    """Owns what the operator has heard from each node's agent, and when.

    A beat counts from when it was seen, so no two clocks are compared.
    """

    def __init__(self, timeout: float) -> None:
        self.faults: dict[str, str | None] = {}
        # Each node's latest census. It stands while an agent that has just started has none yet.
        self.census: dict[str, Census] = {}
        self._timeout = timeout
        self._heard: dict[str, float] = {}
        # The nodes whose Lease has been seen to change. Until then, it may be of any age.
        self._renewing: set[str] = set()

    def hear(self, lease: Object) -> bool:
        """Takes in a Lease. Returns whether it says more than that the agent is still alive."""
        node = labels.annotation(lease, labels.NODE)
        fault = labels.annotation(lease, labels.NODE_FAULT) or None
        known = node in self.faults
        news = node not in self._renewing or self.patience(node) <= 0 or fault != self.faults[node]
        self._heard[node], self.faults[node] = time.monotonic(), fault
        if (census := census_of(lease)) and census != self.census.get(node):
            self.census[node], news = census, True
        if known:
            self._renewing.add(node)
        return news

    def patience(self, node: str) -> float:
        """Returns the seconds until the node's agent counts as silent."""
        return self._heard.setdefault(node, time.monotonic()) + self._timeout - time.monotonic()

    def silence(self, node: str, *, was_silent: bool) -> str | None:
        silent = self.patience(node) <= 0 or (was_silent and node not in self._renewing)
        return f"the agent on node {node} has been silent for over {self._timeout:g} s" if silent else None

    def forget(self, node: str) -> None:
        self._heard.pop(node, None)
        self.faults.pop(node, None)
        self.census.pop(node, None)
        self._renewing.discard(node)
