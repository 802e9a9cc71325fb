"""The controllers' `Runtime` in a cluster, where a replica is a Pod."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import msgspec

from hotseat_engine.contract import GPU_NOT_FOUND, ModelSize, Problem, Report
from hotseat_operator.api.engine_flags import adapter_claims
from hotseat_operator.api.model_deployment import ModelDeployment, Status
from hotseat_operator.api.pod_template import template_fault
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.runtime import Defect, Preparation, SizingRequest, SizingResult
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.nodes import missing_class
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState, PodWriter
from hotseat_operator.kube.objects.pod_status import (
    age,
    failed_starts,
    has_finished,
    is_leaving,
    unschedulable_for,
    was_oom_killed,
)
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods import builders, memory, release_settings
from hotseat_operator.kube.pods.control_key import ControlKeys
from hotseat_operator.kube.pods.guards import guard
from hotseat_operator.kube.pods.records import bounds_of, record_of
from hotseat_operator.kube.pods.resources import DISK, NamespaceLimits, engine_needs, request_for
from hotseat_operator.kube.pods.services import Services
from hotseat_operator.kube.pods.sizing import SizingPods
from hotseat_operator.kube.pods.status import StatusWriter
from hotseat_operator.kube.pods.storage import Reach, Storage, claims_in, disk_needed
from hotseat_operator.kube.pods.upgrades import Upgrades
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import (
    PODS,
    ApiError,
    Client,
    Object,
    quantity,
    refusal,
)
from hotseat_operator.policy.lifecycle.status import PROBING, ReplicaFacts
from hotseat_operator.policy.placement.choice import Bounds, Placement, host_needs, host_peak
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.host_pool import Ceiling
from hotseat_shared.sizes import format_size

# A Pod that has failed, or that its node cannot take, is replaced no sooner. Meanwhile it shows the cause.
_REPLACE_SECONDS = 30.0


class PodRuntime:
    """Turns the controllers' decisions into Pods and their companions, and reads those from the caches.

    `control/runtime.py` says what each method is for. `programs/changes.py` reports the Pods' changes.
    """

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        settings: Settings,
        keys: ControlKeys,
        injections: Injections,
        upgrades: Upgrades,
        status: StatusWriter,
        services: Services,
        probe_node: Callable[[str], None],
    ) -> None:
        self._client = client
        self._state = state
        self._settings = settings
        self._keys = keys
        self._injections = injections
        self._upgrades = upgrades
        self._status = status
        self._services = services
        self._probe_node = probe_node
        self._pods = PodWriter(client, state.pods)
        self._storage = Storage(client, settings)
        # It is set in a copy that stands for an earlier release.
        self._earlier: str | None = None

    @property
    def release(self) -> str:
        return self._upgrades.release if self._earlier is None else self._earlier

    @property
    def _sizing(self) -> SizingPods:
        return SizingPods(self._pods, self._state, self._settings, self.release, self._storage)

    def settings_of(self, replica: ReplicaRecord) -> Object:
        if replica.release == self.release:
            return release_settings.kept(self._settings)
        return release_settings.shown_by(self._state.pods.objects[replica.name], self._settings)

    def with_settings(self, release: str, settings: Mapping[str, Any]) -> "PodRuntime":
        earlier = copy.copy(self)
        earlier._earlier, earlier._settings = release, release_settings.restored(self._settings, settings)
        earlier._storage = Storage(self._client, earlier._settings)
        return earlier

    def replicas(self, model: ModelDeployment) -> list[ReplicaRecord]:
        pods = self._state.pods_of(model, "engine")
        return [record_of(pod, model, self._keys.ring) for pod in pods if not is_leaving(pod)]

    async def prepare(self, model: ModelDeployment) -> Preparation:
        obstacle, reaches = self._obstacle(model), []
        unusable: dict[str, Problem] = {}
        try:
            reaches = [] if obstacle else await self._storage.prepare(model)
            if not obstacle and adapter_claims(model.spec):
                more, unusable = await self._storage.for_adapters(model, self._nodes_for(model, reaches))
                reaches += more
        except ApiError as error:
            obstacle = refusal("PersistentVolumeClaim", error)
        unexposed = await self._services.expose(model)
        return Preparation(
            obstacle, unexposed, partial(self._restrict, model, reaches), unusable, self._state.nodes.hold
        )

    async def size(self, model: ModelDeployment, request: SizingRequest) -> SizingResult | Problem | None:
        return await self._sizing.advance(model, request)

    async def pool_ceilings(
        self, model: ModelDeployment, placement: Placement, predecessors: Collection[str]
    ) -> list[Ceiling]:
        namespace, gpu = model.metadata.namespace, self._state.gpus[placement.gpu].status
        needs = host_needs(model.spec, placement, gpu.device_kind)
        peak = host_peak(model.spec, placement, gpu.device_kind, gpu.capacity_bytes)
        limits = await NamespaceLimits.read(self._client, namespace)
        engines = {
            name: bounds_of(pod)
            for name, pod in (self._state.pods.objects.items() if limits.quotas else ())
            if (pod["metadata"]["namespace"], labels.label(pod, labels.ROLE)) == (namespace, "engine")
        }
        return [
            *memory.pod_ceilings(
                model, builders.CONTAINER, self._settings.engine.resources, limits, needs=needs, peak=peak
            ),
            *memory.quota_ceilings(limits, engines, predecessors, needs=needs),
        ]

    async def lacking_on(self, node: str, model: ModelDeployment, requested: int) -> int | None:
        taken = await memory.requested_on(self._client, node)
        allocatable = self._state.nodes.objects.get(node, {}).get("status", {}).get("allocatable", {})
        if taken is None or (size := quantity(allocatable.get("memory"))) is None:
            return None
        given = quantity(self._given(model)["requests"].get("memory"))
        return max(taken + max(request_for(requested), given or 0) - size, 0)

    async def start(
        self, model: ModelDeployment, size: ModelSize, placement: Placement, *, displaces: bool
    ) -> Problem | None:
        gpus = [self._state.gpus[name] for name in placement.gpus]
        on_cuda = gpus[0].status.device_kind == "cuda"
        injection = self._injections.on(gpus[0].status.node) if on_cuda else None
        if on_cuda and injection is None:
            return PROBING
        classes = self._state.runtime_classes.objects
        if injection and (missing := missing_class(injection.runtime_class_name, classes)):
            return missing
        settings, kind = self._settings, gpus[0].status.device_kind
        limits = await NamespaceLimits.read(self._client, model.metadata.namespace)
        cache_size = await self._storage.cache_size(model, self._state.pods.objects.values())
        peak = host_peak(model.spec, placement, kind, gpus[0].status.capacity_bytes)
        peak += placement.default_pool(model.spec)

        def build(size: ModelSize) -> Object:
            pod = builders.engine_pod(
                model,
                settings,
                self.release,
                self._keys.ring.current,
                size,
                placement,
                gpus,
                injection,
                displaces=displaces,
                cache_size=cache_size,
            )
            needs = engine_needs(len(gpus), peak, disk_needed(model, settings, size, kind))
            return limits.fit(pod, needs, fixed=memory.template_resources(model, builders.CONTAINER))

        problem = await self._create(model, build(size))
        if problem and DISK in problem.message:
            # The request for disk is only a precaution, and a quota does not count a Pod that makes none.
            unknown = msgspec.structs.replace(size, download_bytes=None)
            problem = await self._create(model, build(unknown))
        return problem

    async def enlarge(self, model: ModelDeployment, replica: ReplicaRecord, bounds: Bounds) -> None:
        """Placement goes by the annotation, so the adapters count even where the request cannot grow."""
        if (pod := self._state.pods.objects.get(replica.name)) is None:
            return
        if not bounds.fixed_request:
            request = request_for(bounds.host_memory)
            ours = "memory" not in self._given(model)["limits"]
            if why := await memory.raise_request(
                self._client, pod, builders.CONTAINER, request, and_limit=ours
            ):
                message = (
                    f"Pod {replica.display_name} may need {format_size(request)} with its adapters, and "
                    f"keeps its smaller memory request until it is replaced: {why}"
                )
                await self._status.record(model, "RequestNotRaised", message, warning=True)
        await self._pods.annotate(pod, {labels.BOUNDS: msgspec.json.encode(bounds).decode()})

    async def stop(self, model: ModelDeployment, replica: ReplicaRecord, why: str) -> None:
        if pod := self._state.pods.objects.get(replica.name):
            await self._pods.delete(pod)
            await self._status.record(model, "Retired", f"Pod {replica.display_name} leaves: {why}")

    async def kill(self, name: str, why: str) -> None:
        pod = self._state.pods.objects.get(name)
        if pod and (not is_leaving(pod) or pod["metadata"]["deletionGracePeriodSeconds"] > 1):
            # It gets one second and not zero, since the Pod must stay until kubelet has seen it end.
            await self._client.delete(PODS, pod, grace_seconds=1)
            await events.record(self._client, pod, "Silent", why, warning=True)

    def defect(self, replica: ReplicaRecord, report: Report | None) -> Defect | None:
        if (pod := self._state.pods.objects.get(replica.name)) is None:
            return None
        node = self._state.gpus[replica.gpus[0]].status.node
        if replica.bounds.pool and was_oom_killed(pod, builders.CONTAINER):
            return Defect("it has run out of host memory, part of which was its pool for KV", of_pool=True)
        if has_finished(pod) and age(pod) > _REPLACE_SECONDS:
            return Defect(f"it has ended: {pod['status'].get('message', pod['status']['phase'])}")
        if self._was_injected_wrongly(pod, node, report):
            return Defect(f"node {node} now gives a Pod its GPU in another way")
        if (unschedulable_for(pod) or 0) > _REPLACE_SECONDS:
            return Defect(f"node {node} cannot take it", of_node=True)
        return None

    def may_upgrade(self, model: ModelDeployment, replica: ReplicaRecord) -> bool:
        return self._upgrades.begin(model, replica.gpus)

    async def guard(self, model: ModelDeployment, replicas: list[ReplicaFacts]) -> Problem | None:
        return await guard(self._client, self._state, self._settings, model, replicas)

    async def publish(self, model: ModelDeployment, status: Status, *, exposed: bool) -> None:
        selector = labels.selector(builders.engine_selector(model))
        url = f"http://{model.service_name}.{model.metadata.namespace}.svc/v1" if exposed else None
        addresses = {"url": url, "gateway_port": self._services.routes.port_of(model), "selector": selector}
        await self._status.write(model, status.model_copy(update=addresses))
        await self._sizing.clear(model, status.sizing)
        await self._status.record_crashes(model)

    async def announce(self, model: ModelDeployment, reason: str, message: str, *, routine: bool) -> None:
        await self._status.record(model, reason, message)

    def _given(self, model: ModelDeployment) -> Object:
        return memory.given_resources(model, builders.CONTAINER, self._settings.engine.resources)

    async def _create(self, model: ModelDeployment, pod: Object) -> Problem | None:
        try:
            await self._pods.create(pod)
        except ApiError as error:
            return memory.pod_refusal(model, error)
        return None

    def _obstacle(self, model: ModelDeployment) -> Problem | None:
        settings = self._settings
        if self._state.uninstall:
            return self._state.uninstall
        fault = template_fault(model.spec.pod_template, settings.gpu.cdi.annotation_prefix)
        return Problem("InvalidPodTemplate", fault) if fault else None

    def _restrict(
        self, model: ModelDeployment, reaches: list[Reach], gpus: list[GpuLoad]
    ) -> list[GpuLoad] | Problem:
        """Keeps the GPUs whose nodes match the template's nodeSelector, and can mount the model's volumes."""
        nodes = self._state.nodes.objects
        if selector := (model.spec.pod_template.get("spec") or {}).get("nodeSelector"):
            gpus = [
                gpu
                for gpu in gpus
                if selector.items() <= nodes[gpu.node]["metadata"].get("labels", {}).items()
            ]
            if not gpus:
                message = "no GPU in service is on a node with the labels in podTemplate's nodeSelector"
                return Problem("NoMatchingGPU", message)
        for reach in reaches:
            gpus = [gpu for gpu in gpus if reach.includes(nodes[gpu.node])]
            if not gpus:
                return reach.problem
            if reach.one_node and (attached := self._nodes_mounting(model.metadata.namespace, reach.claim)):
                gpus = [gpu for gpu in gpus if gpu.node in attached] or gpus
        return gpus

    def _nodes_for(self, model: ModelDeployment, reaches: list[Reach]) -> list[Object]:
        """Returns the nodes with a GPU that the model may use, whether or not that is in service."""
        nodes, selector = self._state.nodes.objects, model.spec.gpu.selector
        gpus = [
            GpuLoad.of(gpu, [], None)
            for gpu in self._state.gpus.values()
            if gpu.status.node in nodes and selector.matches(gpu.metadata.labels)
        ]
        usable = self._restrict(model, reaches, gpus)
        return [] if isinstance(usable, Problem) else [nodes[name] for name in {gpu.node for gpu in usable}]

    def _nodes_mounting(self, namespace: str, claim: str) -> set[str]:
        pods = (pod for pod in self._state.pods.objects.values() if pod["metadata"]["namespace"] == namespace)
        return {
            pod["spec"]["nodeName"] for pod in pods if claim in claims_in(pod) and "nodeName" in pod["spec"]
        }

    def _was_injected_wrongly(self, pod: Object, node: str, report: Report | None) -> bool:
        """An engine without its GPU has the node probed again, and is replaced if that finds another way."""
        failures = failed_starts(pod, builders.CONTAINER)
        missing = report is not None and report.problem is not None and report.problem.reason == GPU_NOT_FOUND
        if not (failures or missing) or not (method := labels.annotation(pod, labels.INJECTION)):
            return False
        if (known := self._injections.on(node)) is None:
            return False
        if (known.method, known.runtime_class_name) != (method, pod["spec"].get("runtimeClassName", "")):
            return True
        if self._injections.doubt(node, (pod["metadata"]["uid"], failures)):
            self._probe_node(node)
        return False
