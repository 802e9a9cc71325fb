"""Shows on a Node that its GPUs cannot be read. No GPU is to blame for that, and nothing is tainted."""

from hotseat_operator.api.conditions import Condition, find, stamped
from hotseat_operator.health.verdicts import node_remedy
from hotseat_operator.kube import events, labels
from hotseat_operator.kube.client import NODES
from hotseat_operator.kube.cluster import Cluster
from hotseat_operator.kube.pod_state import conditions_of

TYPE = "HotseatGPUFault"


async def show_node_fault(cluster: Cluster, name: str) -> None:
    node, faults = cluster.nodes.objects.get(name), cluster.node_faults()
    if node is None or name not in faults:
        return
    fault, before = faults[name], find(conditions_of(node), TYPE)
    if fault:
        condition = Condition.of(TYPE, True, "GPUsUnreadable", f"{fault}. {node_remedy(fault)}")
    elif before:
        condition = Condition.of(TYPE, False, "GPUsReadable", "nvidia-smi answers")
    else:
        return
    (condition,) = stamped([condition], conditions_of(node))
    if condition != before:
        patch = {"metadata": {"name": name}, "status": {"conditions": [condition.dump()]}}
        cluster.nodes.put(await cluster.client.apply(NODES, patch, labels.FIELD_MANAGER))
        await events.record(
            cluster.client, node, condition.reason, condition.message, warning=condition.holds
        )
