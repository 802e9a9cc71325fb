"""Shows on a Node that its GPUs cannot be read, or cannot be pooled. Nothing is tainted."""

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import Condition, find, stamped
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import conditions_of
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import NODES

GPU_FAULT, POOL_FAULT = "HotseatGPUFault", "HotseatPoolFault"
# What each says once its fault has passed.
_CLEARED = {
    GPU_FAULT: Problem("GPUsReadable", "nvidia-smi answers"),
    POOL_FAULT: Problem("GPUsPooled", "nothing keeps its GPUs out of the pool"),
}


async def show_node_faults(cluster: Cluster, name: str) -> None:
    """A node that has never had a fault has no condition for it."""
    if (node := cluster.nodes.objects.get(name)) is None:
        return
    before, conditions = conditions_of(node), []
    for type, fault in ((GPU_FAULT, cluster.unreadable(name)), (POOL_FAULT, cluster.pool_fault(name))):
        known = find(before, type)
        if known and type == GPU_FAULT and name not in cluster.heartbeats.faults:
            conditions.append(known)
        elif fault or known:
            said = fault or _CLEARED[type]
            conditions.append(Condition.of(type, fault is not None, said.reason, said.message))
    conditions = stamped(conditions, before)
    if news := [condition for condition in conditions if condition not in before]:
        patch = {"metadata": {"name": name}, "status": {"conditions": [each.dump() for each in conditions]}}
        cluster.nodes.put(await cluster.client.apply(NODES, patch, labels.FIELD_MANAGER))
    for condition in news:
        await events.record(
            cluster.client, node, condition.reason, condition.message, warning=condition.holds
        )
