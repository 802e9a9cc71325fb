"""The controllers' `GpuProvider` in a cluster."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import Condition, stamped
from hotseat_operator.api.shared_gpu import POOLED, SharedGPU
from hotseat_operator.control.runtime import AgentContact, Availability, GpuFindings
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.node_faults import NodeFaults
from hotseat_operator.kube.gpu_access.nodes import is_draining
from hotseat_operator.kube.gpu_access.reservation import reservation_of
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import WAS_UNINSTALLED, ClusterState
from hotseat_operator.kube.objects.gpu_status import apply_gpu_status
from hotseat_operator.kube.objects.heartbeats import Heartbeats
from hotseat_operator.kube.objects.pod_status import is_ready
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import Client
from hotseat_operator.policy.cordon import (
    AGENT_SILENT,
    NODE_NOT_IN_POOL,
    NOT_RESERVED,
    POOL_HELD,
    RUNTIME_CLASS_MISSING,
    UNINSTALLED,
    drained,
    has_reason,
    news,
    readiness,
)
from hotseat_shared.sizes import parse_size


@dataclass(frozen=True)
class ClusterGpus:
    """The SharedGPUs that the agents publish. A CUDA device is in the pool while a reservation holds it."""

    client: Client
    state: ClusterState
    heartbeats: Heartbeats
    injections: Injections
    faults: NodeFaults

    @property
    def gpus(self) -> Mapping[str, SharedGPU]:
        return self.state.gpus

    def availability(self, gpu: SharedGPU) -> Availability:
        if (node := self.state.nodes.objects.get(gpu.status.node)) is None:
            return Availability(pooled=False, node_in_pool=False)
        return Availability(
            pooled=gpu.status.device_kind == "cpu" or reservation_of(self.state, gpu) is not None,
            draining=is_draining(node),
            cut_off=not is_ready(node),
            injection=self.injections.on(gpu.status.node),
            injection_fails=gpu.status.node in self.injections.failures,
        )

    def host_memory(self, node: str) -> int | None:
        """Other workloads are not watched. Where they have taken the memory, the scheduler says so."""
        with contextlib.suppress(KeyError, ValueError):
            return parse_size(self.state.nodes.objects[node]["status"]["allocatable"]["memory"])
        return None

    def agent_contact(self, gpu: SharedGPU) -> AgentContact:
        # The heartbeats' clock starts again with the operator, so an earlier finding stands without it.
        silence = self.heartbeats.silence(gpu.status.node, was_silent=has_reason(gpu, AGENT_SILENT))
        return AgentContact(silence, self.heartbeats.patience(gpu.status.node))

    def why_none_in_service(self) -> Problem | None:
        return self.faults.of_pool()

    async def publish(self, gpu: SharedGPU, findings: GpuFindings) -> None:
        assessment, on_cuda = findings.assessment, gpu.status.device_kind == "cuda"
        pooled = self._pooled(gpu)
        said = [assessment.healthy, assessment.cordoned, pooled, *readiness(assessment, pooled)]
        conditions = stamped(said, gpu.status.conditions)
        injection = self.injections.on(gpu.status.node) if on_cuda and self.injections.detects else None
        ours = {
            "observedGeneration": gpu.metadata.generation,
            "conditions": [condition.dump() for condition in conditions],
            "remedy": assessment.remedy,
            "suspicion": findings.suspicion,
            "reservation": None if pooled.reason == UNINSTALLED else reservation_of(self.state, gpu),
            "injection": injection.dump() if injection else None,
            "holder": findings.lease.holder,
            "transitions": findings.lease.transitions,
            "bookings": [booking.dump() for booking in findings.bookings],
            "departedPods": findings.departed,
        }
        if written := await apply_gpu_status(self.client, labels.FIELD_MANAGER, gpu, ours):
            self.state.gpu_objects.put(written)
            for reason, message, warning in news(gpu, assessment):
                await events.record(self.client, written, reason, message, warning=warning)
            if pooled.reason == POOL_HELD and not has_reason(gpu, POOL_HELD):
                await events.record(self.client, written, pooled.reason, pooled.message, warning=True)

    def _pooled(self, gpu: SharedGPU) -> Condition:
        if cause := self._why_not_pooled(gpu):
            return Condition.of(POOLED, False, cause.reason, cause.message)
        if hold := self.state.nodes.hold:
            return Condition.of(POOLED, True, hold.reason, hold.message)
        return Condition.of(POOLED, True, "Reserved" if gpu.status.device_kind == "cuda" else "Offered")

    def _why_not_pooled(self, gpu: SharedGPU) -> Problem | None:
        name, nodes = gpu.status.node, self.state.nodes
        if self.state.uninstall == WAS_UNINSTALLED:
            return WAS_UNINSTALLED
        if name not in nodes.objects:
            return Problem(
                NODE_NOT_IN_POOL, f"node {name} does not match pool.nodeSelector ({nodes.selector})"
            )
        if is_draining(nodes.objects[name]):
            return drained(name)
        if gpu.status.device_kind == "cpu":
            return None
        fault = self.faults.of_reservations(name)
        if reservation_of(self.state, gpu):
            return (
                fault
                if fault and fault.reason == RUNTIME_CLASS_MISSING
                else self.injections.failures.get(name)
            )
        causes = "Another workload may have it, or the chart's pool values leave it out"
        return fault or Problem(NOT_RESERVED, f"no reservation holds it yet. {causes}")
