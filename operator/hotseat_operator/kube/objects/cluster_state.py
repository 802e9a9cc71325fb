"""The operator's caches of the cluster's objects."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from hotseat_engine.contract import Problem
from hotseat_operator.api.fields import GROUP
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.pool_nodes import PoolNodes
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime import client as kinds
from hotseat_operator.kube.runtime.cache import ObjectCache
from hotseat_operator.kube.runtime.client import PODS, Client, Object
from hotseat_operator.policy.cordon import UNINSTALLED

# This is what stays in the statuses, so an operator that is about to end must say the same.
WAS_UNINSTALLED = Problem(UNINSTALLED, "Hotseat was uninstalled. This returns when it is installed again.")
# An uninstall's Lease goes with the operator's Deployment. The operator's Pod ends within this time of that.
LAST_SECONDS = 60.0


class ClusterState:
    """Owns one cache for each kind that the operator watches, and holds nothing that the cluster does not.

    Reconcilers read it, and put into it only what the API server has answered to their own writes.
    `programs/changes.py` listens to it.
    """

    def __init__(self, settings: Settings) -> None:
        self._namespace = settings.namespace
        self._uninstalled_until = 0.0
        self._gpus: dict[str, SharedGPU] = {}
        tenants, home = settings.watch_namespaces, [settings.namespace]
        ours = partial(ObjectCache, labels=labels.ROLE, namespaces=tenants, group_by=labels.model_uid)
        self.runtime_classes = ObjectCache(kinds.RUNTIME_CLASSES)
        self.nodes = PoolNodes(settings.pool.node_selector)
        self.gpu_objects = ObjectCache(kinds.GPUS, self._parse_gpu)
        self.model_objects = ObjectCache(kinds.MODELS, namespaces=tenants)
        self.pods = ours(PODS, namespaces=tenants and tenants + home, group_by=_pod_group)
        self.services = ours(kinds.SERVICES)
        # Kubernetes' own slices have their Service's labels, and so a role too.
        self.gateway_slices = ours(kinds.ENDPOINT_SLICES, labels=f"{labels.SLICE_MANAGER}={GROUP}")
        self.budgets = ours(kinds.BUDGETS)
        self.network_policies = ours(kinds.NETWORK_POLICIES)
        self.leases = ObjectCache(kinds.LEASES, self._note_uninstall, labels=labels.ROLE, namespaces=home)

    @property
    def caches(self) -> list[ObjectCache]:
        """All caches, in the order in which to fill them: an object comes after those that it refers to."""
        parts = [self.pods, self.services, self.gateway_slices, self.budgets, self.network_policies]
        nodes = self.nodes.matching
        return [self.runtime_classes, nodes, self.gpu_objects, self.model_objects, *parts, self.leases]

    @property
    def gpus(self) -> Mapping[str, SharedGPU]:
        """The SharedGPUs that their agents have described, by name."""
        return self._gpus

    @property
    def uninstall(self) -> Problem | None:
        """Says that Hotseat is being uninstalled, or has been."""
        if (lease := self.leases.objects.get(f"{self._namespace}/{labels.UNINSTALLING}")) is None:
            return WAS_UNINSTALLED if time.monotonic() < self._uninstalled_until else None
        if labels.annotation(lease, labels.ENGINES_ENDED):
            return WAS_UNINSTALLED
        undo = f"If that was called off, delete the Lease {labels.UNINSTALLING} in {self._namespace}."
        return Problem(UNINSTALLED, f"Hotseat is being uninstalled. {undo}")

    def pods_of(self, model: ModelDeployment, role: str) -> list[Object]:
        """Returns a model's engine or sizing Pods, oldest first."""
        return self.pods.group(f"{model.metadata.namespace}/{role}/{model.metadata.uid}")

    def pods_on(self, node: str, role: str) -> list[Object]:
        """Returns a node's reservation or probe Pods, oldest first."""
        return self.pods.group(f"{self._namespace}/{role}/{node}")

    def gateway_pods(self) -> list[Object]:
        return self.pods.group(f"{self._namespace}/{labels.GATEWAY}/")

    def _note_uninstall(self, lease: Object, gone: bool) -> None:
        is_ours = lease["metadata"]["name"] == labels.UNINSTALLING
        if gone and is_ours and labels.annotation(lease, labels.ENGINES_ENDED):
            self._uninstalled_until = time.monotonic() + LAST_SECONDS

    def _parse_gpu(self, body: Object, gone: bool) -> None:
        gpu = SharedGPU.model_validate(body)
        if gone or not gpu.status.uuid:
            self._gpus.pop(gpu.metadata.name, None)
        else:
            self._gpus[gpu.metadata.name] = gpu


@dataclass(frozen=True)
class PodWriter:
    """Creates, annotates and deletes Pods, and has the cache show that at once, ahead of the watch."""

    client: Client
    cache: ObjectCache

    async def create(self, pod: Object) -> None:
        self.cache.put(await self.client.create(PODS, pod))

    async def annotate(self, pod: Object, annotations: dict[str, str]) -> None:
        metadata = {name: pod["metadata"][name] for name in ("namespace", "name", "uid")}
        self.cache.put(await self.client.merge(PODS, {"metadata": metadata | {"annotations": annotations}}))

    async def delete(self, pod: Object) -> None:
        answer = await self.client.delete(PODS, pod)
        if answer and answer["metadata"].get("deletionGracePeriodSeconds"):
            self.cache.put(answer)
        else:
            self.cache.remove(answer if answer and "uid" in answer["metadata"] else pod)


def _pod_group(pod: Object) -> str:
    role = labels.label(pod, labels.ROLE)
    owner = labels.annotation(pod, labels.NODE) if role in labels.NODE_ROLES else labels.model_uid(pod)
    return f"{pod['metadata']['namespace']}/{role}/{owner}"
