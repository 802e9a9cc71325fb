"""Reconciles a node: one reservation Pod for each of its GPUs in the pool."""

import time

from hotseat_engine.contract import Problem
from hotseat_operator.api.pod_template import merged
from hotseat_operator.kube.gpu_access import nodes
from hotseat_operator.kube.gpu_access.reservation import reservation_spec, reserved_uuid
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_parts import KEEPS_ITS_NODE, NO_SIDECAR
from hotseat_operator.kube.objects.pod_status import has_finished, is_leaving, trouble, unschedulable_for
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import PODS, ApiError, Object, refusal

_FAILED = "ReservationFailed"
_LONGEST_BACKOFF_SECONDS = 300.0
# No watch tells of a quota that has been raised.
_REFUSED_SECONDS = 10.0


class Pool:
    """It keeps `cluster.reservation_faults` current: why a node lacks reservations that it should have."""

    def __init__(self, cluster: Cluster, owner: Object) -> None:
        self._cluster = cluster
        self._owner = owner
        # For each reservation that has failed: its last pause, and when that ends.
        self._backoff: dict[str, tuple[float, float]] = {}

    async def reconcile(self, node: str) -> float | None:
        cluster, now = self._cluster, time.monotonic()
        existing = {pod["metadata"]["name"]: pod for pod in cluster.pods_on(node, "reservation")}
        count, fault = self._count(node, existing)
        wanted = [self._pod(node, slot) for slot in range(count)]
        names = {pod["metadata"]["name"] for pod in wanted}
        for name, pod in existing.items():
            if reserved_uuid(pod):
                self._backoff.pop(name, None)
            if is_leaving(pod):
                continue
            if name not in names or has_finished(pod) or self._needs_another_class(pod):
                await self._remove(name, pod)
            elif not reserved_uuid(pod) and unschedulable_for(pod) is None:
                fault = fault or self._failure(node, pod)
        pauses = []
        for pod in (pod for pod in wanted if pod["metadata"]["name"] not in existing):
            if (pause := self._backoff.get(pod["metadata"]["name"], (0.0, now))[1] - now) > 0:
                pauses.append(pause)
                continue
            try:
                cluster.pods.put(await cluster.client.create(PODS, pod))
            except ApiError as error:
                fault = refusal("Reservation", error, f"a reservation on node {node}")
                pauses.append(_REFUSED_SECONDS)
                break
        if fault != cluster.reservation_faults.pop(node, None):
            cluster.node_changed(node)
        if fault:
            cluster.reservation_faults[node] = fault
        return min(pauses, default=None)

    def _count(self, name: str, existing: dict[str, Object]) -> tuple[int, Problem | None]:
        """How many reservations the node should have, and why that is fewer than its GPUs."""
        cluster = self._cluster
        pool, node = cluster.settings.pool, cluster.nodes.objects.get(name)
        # An autoscaler evicts no Pod that says it must not, so on a node that it removes we let go ourselves.
        if node is None or pool.cpu_devices or nodes.is_being_removed(node):
            return 0, None
        census = cluster.heartbeats.census.get(name)
        if divided := nodes.why_divided(node, census):
            return 0, divided
        # Only the agent can tell that the offered GPUs are whole ones. The offer dips while the device
        # plug-in restarts, which is no reason to let go of a GPU.
        held = max((int(each.split("-")[2]) + 1 for each in existing), default=0)
        present = max(nodes.gpu_count(node) if census else 0, held)
        count = present if pool.gpus_per_node is None else min(present, pool.gpus_per_node)
        if not (nodes.has_gpus(node) or census) or nodes.is_paused(node):
            return count, None
        if missing := nodes.missing_class(cluster.injections.runtime_class, cluster.runtime_classes.objects):
            return count, missing
        return count, None if present or nodes.gpu_count(node) else nodes.no_device_plugin(node)

    def _pod(self, node: str, slot: int) -> Object:
        settings = self._cluster.settings
        metadata = labels.on_node(node, "reservation", f"hotseat-reservation-{slot}-{node}", self._owner)
        more = {"namespace": settings.namespace, "labels": NO_SIDECAR, "annotations": KEEPS_ITS_NODE}
        spec = reservation_spec(settings, node, self._cluster.injections.runtime_class)
        return {
            "metadata": merged(metadata, more),
            "spec": spec | {"priorityClassName": settings.reservation_priority_class},
        }

    def _failure(self, node: str, pod: Object) -> Problem | None:
        """A container that keeps failing shows its cause only between two tries, so the last one stands."""
        if cause := trouble(pod):
            return Problem(_FAILED, cause.message)
        known = self._cluster.reservation_faults.get(node)
        return known if known and known.reason == _FAILED else None

    def _needs_another_class(self, pod: Object) -> bool:
        """One that holds its GPU stays, whatever its class."""
        class_name = pod["spec"].get("runtimeClassName", "")
        return not reserved_uuid(pod) and class_name != self._cluster.injections.runtime_class

    async def _remove(self, name: str, pod: Object) -> None:
        if await self._cluster.client.delete(PODS, pod) and has_finished(pod):
            pause = min(2 * self._backoff.get(name, (0.5, 0.0))[0], _LONGEST_BACKOFF_SECONDS)
            self._backoff[name] = (pause, time.monotonic() + pause)
            cause = pod["status"].get("message", "it ended")
            await events.record(self._cluster.client, pod, _FAILED, cause, warning=True)
