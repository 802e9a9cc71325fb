"""Where a model's next replica goes: the policy's choice, among the nodes on which its Pod can run."""

import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.gpu_pool import Sites
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.pods.storage import Reach, claims_in
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.cordon import only_place
from hotseat_operator.policy.lifecycle.status import RESERVING
from hotseat_operator.policy.placement.choice import Placement, eligible
from hotseat_operator.policy.placement.gpu_load import GpuLoad

# A node that could not take a model's Pod is passed over for this long.
_SHUN_SECONDS = 600.0


class Placer:
    """For one reconcile of one model."""

    def __init__(self, cluster: Cluster, sites: Sites, model: ModelDeployment, reaches: list[Reach]) -> None:
        self._cluster = cluster
        self._sites = sites
        self._model = model
        self._reaches = reaches

    def nodes(self) -> list[str] | Problem:
        """Those on which it might run, whatever its size."""
        usable = self._usable(self._sites.now())
        return usable if isinstance(usable, Problem) else sorted({site.node for site in usable})

    def place(
        self,
        size: ModelSize,
        outdated: list[Object],
        *,
        avoiding: str | None = None,
        near: Sequence[str] = (),
        beside: bool = False,
    ) -> Placement | Problem:
        """Never on the node to avoid. If it can be, on the GPUs `near`, or else on no shunned node.

        It may count on the room of its outdated replicas, unless it is to run `beside` them.
        """
        cluster, model = self._cluster, self._model
        moving = any(map(cluster.mover.moves, map(key_of, outdated)))
        place = partial(cluster.mover.place, model, size, moving=moving)
        shunned = {
            node for node, until in cluster.shunned.get(model.key, {}).items() if until > time.monotonic()
        }
        usable = self._usable(self._sites.now(besides=[] if beside else outdated))
        if isinstance(usable, Problem):
            problem = usable
        else:
            welcome = [site for site in usable if site.node not in {avoiding, *shunned}]
            attempts = [[site for site in welcome if site.name in near]] if near else []
            for sites in [*attempts, welcome, *([usable] if shunned and avoiding is None else [])]:
                if isinstance(choice := place(sites), Placement):
                    return choice
                problem = choice
        if any(model.spec.gpu.selector.matches(gpu.metadata.labels) for gpu in cluster.returning()):
            return RESERVING
        pool = self._usable(self._sites.now(besides=outdated, closed_too=True))
        there = pool if isinstance(pool, Problem) else place(pool)
        for name in there.gpus if isinstance(there, Placement) else ():
            if not cluster.takes_replicas(name):
                return only_place(cluster.gpus[name], model.metadata.name)
        return problem

    def shun(self, node: str) -> None:
        self._cluster.shunned[self._model.key][node] = time.monotonic() + _SHUN_SECONDS

    def _usable(self, sites: list[GpuLoad]) -> list[GpuLoad] | Problem:
        usable, nodes = eligible(self._model, sites), self._cluster.nodes.objects
        if isinstance(usable, Problem):
            cause = None if sites else self._cluster.first_node_fault()
            return replace(usable, message=f"the pool has no GPU in service. {cause}") if cause else usable
        selector = (self._model.spec.pod_template.get("spec") or {}).get("nodeSelector")
        if selector:
            usable = [
                site
                for site in usable
                if selector.items() <= nodes[site.node]["metadata"].get("labels", {}).items()
            ]
            if not usable:
                return Problem(
                    "NoMatchingGPU",
                    "no GPU in service is on a node with the labels in podTemplate's nodeSelector",
                )
        for reach in self._reaches:
            usable = [site for site in usable if reach.includes(nodes[site.node])]
            if not usable:
                message = (
                    f"the volume of claim {reach.claim} cannot be mounted on any node that has a GPU for it"
                )
                return Problem("VolumeOutOfReach", f"{message}. Use a volume that those nodes can reach.")
            if reach.one_node and (attached := self._nodes_with(reach.claim)):
                usable = [site for site in usable if site.node in attached] or usable
        return usable

    def _nodes_with(self, claim: str) -> set[str]:
        namespace, pods = self._model.metadata.namespace, self._cluster.pods.objects.values()
        mounting = (
            pod for pod in pods if pod["metadata"]["namespace"] == namespace and claim in claims_in(pod)
        )
        return {pod["spec"]["nodeName"] for pod in mounting if "nodeName" in pod["spec"]}
