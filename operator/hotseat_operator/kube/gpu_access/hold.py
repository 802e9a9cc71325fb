"""Holds the pool as it was while its selector matches no node, which is far likelier a slip than a wish."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import find
from hotseat_operator.api.pod_template import merged
from hotseat_operator.api.shared_gpu import POOLED, SharedGPU
from hotseat_operator.kube.gpu_access.detection import AGENT
from hotseat_operator.kube.gpu_access.nodes import is_draining
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState, PodWriter
from hotseat_operator.kube.objects.pod_status import has_finished, is_leaving
from hotseat_operator.kube.runtime.client import DAEMON_SETS, NODES, ApiError, Client, Object
from hotseat_operator.policy.cordon import AGENT_SILENT, NODE_DRAINED, POOL_HELD, has_reason

log = logging.getLogger(__name__)

# Nodes that lose their label within this long of each other count as having lost it together. No watch sees
# a held node, so it is also how often those are read.
REVIEW_SECONDS = 3.0


@dataclass(frozen=True)
class PoolHold:
    """Decides which of the nodes that no longer match stay in the pool, and runs an agent on each of them.

    The agent's DaemonSet has the same selector, and without an agent a GPU would take no new replica.
    """

    client: Client
    state: ClusterState
    namespace: str
    # The owner reference of the agents' Pods.
    owner: Object
    # It is called when a hold begins or ends.
    changed: Callable[[], None]

    async def recall(self) -> None:
        """Finds the last leader's nodes, if none matches. Nothing may be reconciled before it returns."""
        while not self.state.nodes.matching.objects:
            try:
                return await self._hold(
                    {gpu.status.node for gpu in self.state.gpus.values() if _was_pooled(gpu)}
                )
            except ApiError as error:
                log.warning("cannot read the pool's nodes, and will try again: %s", error)
                await asyncio.sleep(REVIEW_SECONDS)
        return None

    async def run(self) -> None:
        nodes = self.state.nodes
        while True:
            nodes.departure.clear()
            try:
                await self._review()
            except ApiError as error:
                log.warning("cannot review the pool's nodes, and will try again: %s", error)
            else:
                if not nodes.hold:
                    await nodes.departure.wait()
            await asyncio.sleep(REVIEW_SECONDS)

    async def _review(self) -> None:
        nodes = self.state.nodes
        if nodes.matching.objects:
            for name in nodes.unmatched:
                nodes.let_go(name)
        await self._hold(set(nodes.unmatched))
        await self._run_agents([name for name in nodes.unmatched if not is_draining(nodes.objects[name])])

    async def _hold(self, names: set[str]) -> None:
        """Holds those of these nodes that still exist."""
        nodes = self.state.nodes
        for name in names:
            if body := await self.client.get(NODES, None, name):
                nodes.put(body)
            else:
                nodes.let_go(name)
        message = (
            f"no node matches pool.nodeSelector ({nodes.selector}), so the pool is held as it was. Mend the "
            "selector, or the nodes' labels"
        )
        if nodes.set_hold(Problem(POOL_HELD, message) if nodes.unmatched else None):
            log.warning("%s", message if nodes.hold else "the pool is no longer held")
            self.changed()

    async def _run_agents(self, nodes: list[str]) -> None:
        daemon_set = await self.client.get(DAEMON_SETS, self.namespace, AGENT) if nodes else None
        pods = [self._agent(daemon_set, node) for node in nodes] if daemon_set else []
        missing = {pod["metadata"]["name"]: pod for pod in pods}
        writer = PodWriter(self.client, self.state.pods)
        for pod in list(self.state.pods.objects.values()):
            if (pod["metadata"]["namespace"], labels.label(pod, labels.ROLE)) != (self.namespace, "agent"):
                continue
            is_wanted = missing.pop(pod["metadata"]["name"], None) and not has_finished(pod)
            if not is_wanted and not is_leaving(pod):
                await writer.delete(pod)
        for pod in missing.values():
            await writer.create(pod)

    def _agent(self, daemon_set: Object, node: str) -> Object:
        name = f"{AGENT}-{daemon_set['metadata']['generation']}-{node}"
        metadata = labels.on_node(node, "agent", name, self.owner) | {"namespace": self.namespace}
        template = daemon_set["spec"]["template"]
        spec = template["spec"] | {"nodeName": node, "nodeSelector": {}}
        return {"metadata": merged(template["metadata"], metadata), "spec": spec}


def _was_pooled(gpu: SharedGPU) -> bool:
    if pooled := find(gpu.status.conditions, POOLED):
        return pooled.holds or pooled.reason == NODE_DRAINED or bool(gpu.status.reservation)
    # Earlier releases wrote no such condition.
    return bool(gpu.status.reservation) or not has_reason(gpu, AGENT_SILENT)
