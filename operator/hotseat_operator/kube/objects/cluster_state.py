"""The operator's view of the cluster, which its reconcilers share. `changes.py` keeps it current."""

import asyncio
import time
from collections import defaultdict
from functools import partial

from hotseat_engine.contract import Problem
from hotseat_operator.api.fields import seconds
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.kube.gpu_access import nodes
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.reservation import reserved_uuid
from hotseat_operator.kube.objects import heartbeats, labels
from hotseat_operator.kube.objects.pod_status import is_leaving, is_ready
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.pods.inputs import release_of
from hotseat_operator.kube.pods.platform import ClusterPlatform
from hotseat_operator.kube.pods.storage import Storage
from hotseat_operator.kube.runtime.cache import ObjectCache, key_of
from hotseat_operator.kube.runtime.client import (
    BUDGETS,
    GPUS,
    LEASES,
    MODELS,
    NETWORK_POLICIES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    SERVICES,
    ApiError,
    Client,
    Object,
    refusal,
)
from hotseat_operator.policy.cordon import eviction, keeps_replicas, takes_replicas
from hotseat_operator.policy.lifecycle.caps import Admission
from hotseat_operator.policy.placement.rebalance import Mover

# Status follows a swap this much later, so that it is off the swap's path and a burst is one write.
STATUS_DELAY_SECONDS = 0.5
_RESERVING_SECONDS = 30.0


class Cluster:
    def __init__(self, client: Client, settings: Settings, control_key: bytes) -> None:
        self.control_key = control_key
        self.release = release_of(settings, control_key)
        self.client = client
        self.settings = settings
        self.platform = ClusterPlatform(client, settings, lambda name: self.gpus.get(name))
        self.fleet: Fleet
        self.model_queue, self.gpu_queue, self.node_queue = WorkQueue(), WorkQueue(), WorkQueue()
        self.agent_queue = WorkQueue()
        self.injections = Injections(settings.gpu)
        # For each node that lacks reservations, why.
        self.reservation_faults: dict[str, Problem] = {}
        self.heartbeats = heartbeats.Heartbeats(seconds(settings.health.agent_timeout))
        self.mover = Mover()
        self.placing = asyncio.Lock()
        self.admission = Admission(settings.caps)
        self.models = self.admission.models
        self.storage = Storage(client, settings)
        # The GPUs whose Pods have changed, for whoever reads and clears it.
        self.unsettled: set[str] = set()
        self.gpus: dict[str, SharedGPU] = {}
        pool = ",".join(f"{name}={value}" for name, value in settings.pool.node_selector.items())
        self.nodes = ObjectCache(NODES, labels=pool or None)
        self.runtime_classes = ObjectCache(RUNTIME_CLASSES)
        self.gpu_objects = ObjectCache(GPUS)
        tenants, home = settings.watch_namespaces, [settings.namespace]
        ours = partial(ObjectCache, labels=labels.ROLE, namespaces=tenants, group_by=labels.model_uid)
        self.model_objects = ObjectCache(MODELS, namespaces=tenants)
        self.pods = ours(PODS, namespaces=tenants and tenants + home, group_by=_pod_group)
        self.services = ours(SERVICES)
        self.budgets = ours(BUDGETS)
        self.network_policies = ours(NETWORK_POLICIES)
        self.leases = ObjectCache(LEASES, labels=labels.ROLE, namespaces=home)
        # For each replica, its crashes that have been made Events.
        self.told_crashes: dict[str, set[str]] = {}
        # For each model, the nodes that could not take its Pod, and until when they are passed over.
        self.shunned: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._offers: dict[str, object] = {}
        self._unreserved: dict[str, float] = {}
        self._review: asyncio.TimerHandle | None = None

    @property
    def mirrors(self) -> list[ObjectCache]:
        parts = [self.pods, self.services, self.budgets, self.network_policies]
        return [self.runtime_classes, self.nodes, self.gpu_objects, self.model_objects, *parts, self.leases]

    @property
    def uninstalling(self) -> bool:
        return f"{self.settings.namespace}/{labels.UNINSTALLING}" in self.leases.objects

    def pods_of(self, model: ModelDeployment, role: str) -> list[Object]:
        return self.pods.group(f"{model.metadata.namespace}/{role}/{model.metadata.uid}")

    def is_of_another_release(self, pod: Object) -> bool:
        return labels.annotation(pod, labels.RELEASE) != self.release

    def pods_on(self, node: str, role: str) -> list[Object]:
        """Its reservations, or its probe."""
        return self.pods.group(f"{self.settings.namespace}/{role}/{node}")

    def reservation(self, gpu: SharedGPU) -> str | None:
        reservations = self.pods_on(gpu.status.node, "reservation")
        holding = (pod for pod in reservations if reserved_uuid(pod) == gpu.status.uuid)
        return next((pod["metadata"]["name"] for pod in holding), None)

    def pooled(self, name: str) -> SharedGPU | None:
        """The GPU, if it is ours to use. Engines leave one that is not, at once."""
        gpu = self.gpus.get(name)
        if gpu is None or gpu.status.node not in self.nodes.objects:
            return None
        return gpu if gpu.status.device_kind == "cpu" or self.reservation(gpu) else None

    def in_service(self, name: str) -> SharedGPU | None:
        """The GPU, if replicas may stay on it."""
        gpu = self.pooled(name)
        return gpu if gpu and keeps_replicas(gpu) else None

    def returning(self) -> list[SharedGPU]:
        """The GPUs that have only just lost their reservation, which is being made again."""
        horizon = time.monotonic() - _RESERVING_SECONDS
        self._unreserved = {name: when for name, when in self._unreserved.items() if when > horizon}
        gpus = (self.gpus[name] for name in self._unreserved if name in self.gpus and not self.pooled(name))
        return [
            gpu
            for gpu in gpus
            if gpu.status.node in self.nodes.objects and not self.is_draining(gpu.metadata.name)
        ]

    def is_draining(self, name: str) -> bool:
        node = self._node_of(name)
        return node is not None and nodes.is_draining(node)

    def is_cut_off(self, name: str) -> bool:
        """The GPU's node is not heard by the API server."""
        node = self._node_of(name)
        return node is not None and not is_ready(node)

    def _node_of(self, name: str) -> Object | None:
        return self.nodes.objects.get(self.gpus[name].status.node) if name in self.gpus else None

    def node_faults(self) -> dict[str, str | None]:
        """For each node that should have GPUs. That an agent finds none on another is no fault."""
        with_gpus = {gpu.status.node for gpu in self.gpus.values()}
        with_gpus |= {name for name, node in self.nodes.objects.items() if nodes.gpu_count(node)}
        return {node: fault for node, fault in self.heartbeats.faults.items() if node in with_gpus}

    def unreadable(self, node: str) -> Problem | None:
        """Why the agent on a node of the pool cannot read its GPUs, and what to change."""
        if not (fault := self.node_faults().get(node)):
            return None
        return nodes.unreadable(
            self.nodes.objects[node], fault, self.settings.namespace, self.injections.runtime_class
        )

    def pool_fault(self, node: str) -> Problem | None:
        """Why a node's GPUs are not reserved, or cannot be given to engines."""
        return self.reservation_faults.get(node) or self.injections.failures.get(node)

    def first_node_fault(self) -> str | None:
        """For a model that finds no GPU in service."""
        unreadable = (
            name for name, fault in self.node_faults().items() if fault and name in self.nodes.objects
        )
        for name in sorted({*self.reservation_faults, *self.injections.failures, *unreadable}):
            if fault := self.pool_fault(name) or self.unreadable(name):
                return f"On node {name}: {fault.message}"
        return None

    def node_changed(self, node: str) -> None:
        """Has the node and its GPUs looked at again."""
        self.node_queue.add(node)
        for name, gpu in self.gpus.items():
            if gpu.status.node == node:
                self.gpu_queue.add(name)
                self.offer_changed(name)

    async def delete_pod(self, pod: Object) -> None:
        answer = await self.client.delete(PODS, pod)
        if answer and answer["metadata"].get("deletionGracePeriodSeconds"):
            self.pods.put(answer)
        else:
            self.pods.remove(answer if answer and "uid" in answer["metadata"] else pod)

    async def create_pod(self, pod: Object) -> Problem | None:
        try:
            self.pods.put(await self.client.create(PODS, pod))
        except ApiError as error:
            return refusal("Pod", error)
        return None

    def wrote_status(self, body: Object) -> None:
        """Takes in a model's status that the operator has written, which is no news to reconcile."""
        before, model = self.models.get(key_of(body)), None if is_leaving(body) else parse_model(body)
        if not (before and model and before.metadata == model.metadata):
            # Somebody else has changed it meanwhile.
            self.model_objects.put(body)
        elif self.model_objects.store(body):
            self.admission.put(model, body["metadata"]["creationTimestamp"])

    def takes_replicas(self, name: str) -> bool:
        gpu = self.in_service(name)
        if gpu is None or not takes_replicas(gpu) or self.fleet.lease(name) is None:
            return False
        injects = gpu.status.node not in self.injections.failures
        return injects and not self.is_cut_off(name) and not self.is_draining(name)

    def offer_changed(self, name: str) -> None:
        """Has every model looked at again, if this GPU is now usable in another way."""
        gpu = self.pooled(name)
        offer = gpu and (
            gpu.metadata.labels,
            gpu.status.capacity_bytes,
            keeps_replicas(gpu),
            eviction(gpu),
            self.takes_replicas(name),
            self.is_cut_off(name),
            self.injections.on(gpu.status.node),
        )
        if offer != (before := self._offers.pop(name, None)):
            self.unsettled.add(name)
            if before and not offer:
                self._unreserved[name] = time.monotonic()
            self.review_models()
        if offer:
            self._offers[name] = offer

    def review_models(self) -> None:
        """Soon, and once for a burst of changes."""

        def review() -> None:
            self._review = None
            for key in self.models:
                self.model_queue.add(key)

        self._review = self._review or asyncio.get_running_loop().call_later(STATUS_DELAY_SECONDS, review)


def _pod_group(pod: Object) -> str:
    role = labels.label(pod, labels.ROLE)
    owner = labels.annotation(pod, labels.NODE) if role in labels.NODE_ROLES else labels.model_uid(pod)
    return f"{pod['metadata']['namespace']}/{role}/{owner}"
