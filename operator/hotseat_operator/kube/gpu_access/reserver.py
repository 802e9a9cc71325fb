"""Keeps one reservation Pod for each of a node's GPUs in the pool."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from hotseat_engine.contract import Problem
from hotseat_operator.api.pod_template import merged
from hotseat_operator.kube.gpu_access import nodes
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.node_faults import NodeFaults
from hotseat_operator.kube.gpu_access.reservation import reservation_spec, reserved_uuid
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.heartbeats import Heartbeats
from hotseat_operator.kube.objects.pod_parts import KEEPS_ITS_NODE, NO_SIDECAR
from hotseat_operator.kube.objects.pod_status import has_finished, is_leaving, trouble, unschedulable_for
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import PODS, ApiError, Client, Object, refusal
from hotseat_operator.policy.cordon import RUNTIME_CLASS_MISSING
from hotseat_shared.backoff import Backoff

_FAILED = "ReservationFailed"
_BACKOFF = Backoff(1.0, 300.0)
# A refused Pod is tried again at this interval, since no watch sees a quota that has been raised.
_REFUSED_SECONDS = 10.0


@dataclass(frozen=True)
class Reserver:
    """Owns the back-off of each reservation that fails, and records in `faults` why a node lacks some."""

    client: Client
    state: ClusterState
    settings: Settings
    # The owner reference of the Pods.
    owner: Object
    heartbeats: Heartbeats
    injections: Injections
    faults: NodeFaults
    node_changed: Callable[[str], None]
    # For each reservation that has failed: how often in a row, and when it may be tried again.
    _failures: dict[str, tuple[int, float]] = field(default_factory=dict, init=False)

    async def reconcile(self, node: str) -> float | None:
        now = time.monotonic()
        existing = {pod["metadata"]["name"]: pod for pod in self.state.pods_on(node, "reservation")}
        count, fault = self._count(node, existing)
        wanted = [self._pod(node, slot) for slot in range(count)]
        names = {pod["metadata"]["name"] for pod in wanted}
        for name, pod in existing.items():
            if reserved_uuid(pod):
                self._failures.pop(name, None)
            if is_leaving(pod):
                continue
            if name not in names or has_finished(pod) or self._needs_another_class(pod):
                await self._remove(name, pod)
            elif not reserved_uuid(pod) and unschedulable_for(pod) is None:
                fault = fault or self._failure(node, pod)
        pauses = []
        for pod in (pod for pod in wanted if pod["metadata"]["name"] not in existing):
            if (pause := self._failures.get(pod["metadata"]["name"], (0, now))[1] - now) > 0:
                pauses.append(pause)
                continue
            try:
                self.state.pods.put(await self.client.create(PODS, pod))
            except ApiError as error:
                refused = refusal("Reservation", error, f"a reservation on node {node}")
                fault = fault if fault and fault.reason == RUNTIME_CLASS_MISSING else refused
                pauses.append(_REFUSED_SECONDS)
                break
        if self.faults.set_of_reservations(node, fault):
            self.node_changed(node)
        return min(pauses, default=None)

    def _count(self, name: str, existing: dict[str, Object]) -> tuple[int, Problem | None]:
        """Returns how many reservations the node should have, and why that is fewer than its GPUs."""
        pool, node = self.settings.pool, self.state.nodes.objects.get(name)
        # An autoscaler may not evict a reservation, so the operator deletes those on a node being removed.
        if node is None or pool.cpu_devices or nodes.is_being_removed(node):
            return 0, None
        census = self.heartbeats.census.get(name)
        if divided := nodes.why_divided(node, census):
            return 0, divided
        # Only the agent can tell that the offered GPUs are whole ones. The offer dips while the device
        # plug-in restarts, which is no reason to let go of a GPU.
        held = max((int(each.split("-")[2]) + 1 for each in existing), default=0)
        present = max(nodes.gpu_count(node) if census else 0, held)
        count = present if pool.gpus_per_node is None else min(present, pool.gpus_per_node)
        if not (nodes.has_gpus(node) or census) or nodes.is_paused(node):
            return count, None
        if missing := nodes.missing_class(self.injections.runtime_class, self.state.runtime_classes.objects):
            return count, missing
        return count, None if present or nodes.gpu_count(node) else nodes.no_device_plugin(node)

    def _pod(self, node: str, slot: int) -> Object:
        settings = self.settings
        metadata = labels.on_node(node, "reservation", f"hotseat-reservation-{slot}-{node}", self.owner)
        more = {"namespace": settings.namespace, "labels": NO_SIDECAR, "annotations": KEEPS_ITS_NODE}
        spec = reservation_spec(settings, node, self.injections.runtime_class)
        return {
            "metadata": merged(metadata, more),
            "spec": spec | {"priorityClassName": settings.reservation_priority_class},
        }

    def _failure(self, node: str, pod: Object) -> Problem | None:
        """A container that keeps failing shows its cause only between tries, so the last cause stands."""
        if cause := trouble(pod):
            return Problem(_FAILED, cause.message)
        known = self.faults.of_reservations(node)
        return known if known and known.reason == _FAILED else None

    def _needs_another_class(self, pod: Object) -> bool:
        """A reservation that holds its GPU stays, whatever its runtime class."""
        class_name = pod["spec"].get("runtimeClassName", "")
        return not reserved_uuid(pod) and class_name != self.injections.runtime_class

    async def _remove(self, name: str, pod: Object) -> None:
        if await self.client.delete(PODS, pod) and has_finished(pod):
            failures = self._failures.get(name, (0, 0.0))[0] + 1
            self._failures[name] = (failures, time.monotonic() + _BACKOFF.delay(failures))
            cause = pod["status"].get("message", "it ended")
            await events.record(self.client, pod, _FAILED, cause, warning=True)
