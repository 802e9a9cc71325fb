"""Why a node's GPUs cannot be read or pooled, and the conditions that show it on the Node."""

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import Condition, find, stamped
from hotseat_operator.kube.gpu_access import nodes
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.heartbeats import Heartbeats
from hotseat_operator.kube.objects.pod_status import conditions_of
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import NODES, Client
from hotseat_operator.policy.cordon import (
    NO_GPU,
    NO_MATCHING_NODE,
    NODE_DRAINED,
    RUNTIME_CLASS_MISSING,
    drained,
)

GPU_FAULT, POOL_FAULT = "HotseatGPUFault", "HotseatPoolFault"
# What each condition says once its fault has passed.
_CLEARED = {
    GPU_FAULT: Problem("GPUsReadable", "nvidia-smi answers"),
    POOL_FAULT: Problem("GPUsPooled", "nothing keeps its GPUs out of the pool"),
}


class NodeFaults:
    """Owns the faults that `Reserver` finds, and joins them with those of the agents and the probes."""

    def __init__(
        self, state: ClusterState, heartbeats: Heartbeats, injections: Injections, namespace: str
    ) -> None:
        self._state = state
        self._heartbeats = heartbeats
        self._injections = injections
        self._namespace = namespace
        self._of_reservations: dict[str, Problem] = {}

    def of_reservations(self, node: str) -> Problem | None:
        """Returns why the node lacks reservations that it should have."""
        return self._of_reservations.get(node)

    def set_of_reservations(self, node: str, fault: Problem | None) -> bool:
        """Returns whether that is a change."""
        before = self._of_reservations.pop(node, None)
        if fault:
            self._of_reservations[node] = fault
        return fault != before

    def of_agents(self) -> dict[str, str | None]:
        """Returns what each agent says of nvidia-smi, but only for the nodes that should have GPUs."""
        with_gpus = {gpu.status.node for gpu in self._state.gpus.values()}
        with_gpus |= {name for name, node in self._state.nodes.objects.items() if nodes.gpu_count(node)}
        return {node: fault for node, fault in self._heartbeats.faults.items() if node in with_gpus}

    def of_pool(self) -> Problem | None:
        """Says why no GPU is in service, where the nodes are the cause."""
        pooled = self._state.nodes.objects
        if not pooled:
            cause = f"No node matches pool.nodeSelector ({self._state.nodes.selector})"
            return Problem(NO_MATCHING_NODE, f"{cause}. Mend that value of the chart, or label the nodes.")
        unreadable = (name for name, fault in self.of_agents().items() if fault and name in pooled)
        for name in sorted({*self._of_reservations, *self._injections.failures, *unreadable}):
            if fault := self._unpooled(name) or self._unreadable(name):
                reason = fault.reason if fault.reason == RUNTIME_CLASS_MISSING else NO_GPU
                where = "The cause" if f"node {name}" in fault.message else f"On node {name}"
                return Problem(reason, f"{where}: {fault.message}")
        with_gpus = {gpu.status.node for gpu in self._state.gpus.values()} & pooled.keys()
        if draining := [name for name in with_gpus or pooled if nodes.is_draining(pooled[name])]:
            return Problem(NODE_DRAINED, f"Its {drained(min(draining)).message}")
        return None

    async def show(self, client: Client, name: str) -> None:
        """Writes the Node's conditions, and taints nothing. One that has never had a fault gets none."""
        if (node := self._state.nodes.objects.get(name)) is None:
            return
        before, conditions = conditions_of(node), []
        for type, fault in ((GPU_FAULT, self._unreadable(name)), (POOL_FAULT, self._unpooled(name))):
            known = find(before, type)
            if known and type == GPU_FAULT and name not in self._heartbeats.faults:
                conditions.append(known)
            elif fault or known:
                said = fault or _CLEARED[type]
                conditions.append(Condition.of(type, fault is not None, said.reason, said.message))
        conditions = stamped(conditions, before)
        if news := [condition for condition in conditions if condition not in before]:
            status = {"conditions": [condition.dump() for condition in conditions]}
            patch = {"metadata": {"name": name}, "status": status}
            self._state.nodes.put(await client.apply(NODES, patch, labels.FIELD_MANAGER))
        for condition in news:
            await events.record(client, node, condition.reason, condition.message, warning=condition.holds)

    def _unreadable(self, name: str) -> Problem | None:
        """Returns why the agent on a node of the pool cannot read its GPUs, and what to change."""
        if not (fault := self.of_agents().get(name)):
            return None
        node = self._state.nodes.objects[name]
        return nodes.unreadable(node, fault, self._namespace, self._injections.runtime_class)

    def _unpooled(self, name: str) -> Problem | None:
        """Returns why a node's GPUs are not reserved, or cannot be given to engines."""
        return self._of_reservations.get(name) or self._injections.failures.get(name)
