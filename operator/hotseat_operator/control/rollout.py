"""Brings a model's engine Pods in line with its spec: it retires some, and starts others."""

from dataclasses import dataclass
from functools import partial

from hotseat_engine.contract import GPU_NOT_FOUND, ModelSize, Problem, Report
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.placer import Placer
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import age, failed_starts, has_finished, unschedulable_for
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.sizing import Sizer
from hotseat_operator.kube.pods.upgrades import Upgrades
from hotseat_operator.kube.replicas import Replicas
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.lifecycle.rollout import to_retire
from hotseat_operator.policy.lifecycle.status import PROBING, UPGRADE_QUEUED
from hotseat_operator.policy.placement.choice import Placement

# A Pod that has failed, or that its node cannot take, is replaced no sooner. Meanwhile it shows the cause.
_REPLACE_SECONDS = 30.0


@dataclass(frozen=True)
class Rollout:
    """For one reconcile of one model."""

    cluster: Cluster
    model: ModelDeployment
    body: Object
    replicas: Replicas
    sizer: Sizer
    placer: Placer
    upgrades: Upgrades
    # Why none of its Pods can be started.
    obstacle: Problem | None

    async def advance(self) -> Problem | None:
        """Says why a replica that is missing could not be started."""
        await self._drop_the_broken()
        await self._retire()
        return self.obstacle or await self._fill()

    async def _drop_the_broken(self) -> None:
        for pod in self.replicas.staying():
            if why := self._why_broken(pod):
                await self._delete(pod, why)

    def _why_broken(self, pod: Object) -> str | None:
        cluster, gpus = self.cluster, labels.gpus(pod)
        for gpu in gpus:
            # In a drain nothing else can take the GPU, so there is time to start a successor first.
            if not cluster.pooled(gpu) and not cluster.is_draining(gpu):
                return f"GPU {gpu} has left the pool"
        node, heard = cluster.gpus[gpus[0]].status.node, cluster.fleet.report(key_of(pod))
        if has_finished(pod) and age(pod) > _REPLACE_SECONDS:
            return f"it has ended: {pod['status'].get('message', pod['status']['phase'])}"
        if self._was_injected_wrongly(pod, node, heard):
            return f"node {node} now gives a Pod its GPU in another way"
        if (unschedulable_for(pod) or 0) > _REPLACE_SECONDS and self._fits_elsewhere(node):
            self.placer.shun(node)
            return f"node {node} cannot take it"
        if cluster.is_cut_off(gpus[0]) and not heard and self._fits_elsewhere(node):
            return f"node {node} is not ready, and the engine does not answer"
        return None

    def _was_injected_wrongly(self, pod: Object, node: str, report: Report | None) -> bool:
        """An engine without its GPU has the node probed again, and goes if that finds another way."""
        cluster, failures = self.cluster, failed_starts(pod, builders.CONTAINER)
        missing = report is not None and report.problem is not None and report.problem.reason == GPU_NOT_FOUND
        if not (failures or missing) or not (method := labels.annotation(pod, labels.INJECTION)):
            return False
        if (known := cluster.injections.on(node)) is None:
            return False
        if (known.method, known.runtime_class_name) != (method, pod["spec"].get("runtimeClassName", "")):
            return True
        if cluster.injections.doubt(node, (pod["metadata"]["uid"], failures)):
            cluster.node_queue.add(node)
        return False

    async def _retire(self) -> None:
        pods = {pod["metadata"]["name"]: pod for pod in self.replicas.staying()}
        standings = list(map(self.replicas.standing, pods.values()))
        for each in (each for each in standings if each.evicted):
            # A lost GPU can keep containers from starting anywhere on its node.
            self.placer.shun(self.cluster.gpus[each.gpu].status.node)
        movable = not all(each.gpu_in_service for each in standings) and self._fits_elsewhere()
        for name, why in to_retire(standings, self.model.spec.replicas, fits_elsewhere=movable).items():
            await self._delete(pods[name], why)

    async def _fill(self) -> Problem | None:
        replicas, wanted = self.replicas, self.model.spec.replicas
        while sum(map(replicas.is_current, replicas.staying())) < wanted:
            apt = list(filter(replicas.is_apt, replicas.staying()))
            if len(apt) > wanted:
                # One of them is being upgraded, and the next waits for that.
                return None
            old = list(filter(self.cluster.is_of_another_release, apt))[-1] if len(apt) == wanted else None
            if old and not self.upgrades.begin(self.model, old):
                return UPGRADE_QUEUED
            if isinstance(size := await self.sizer.find(), Problem):
                return size
            if problem := await self._start(size, labels.gpus(old) if old else []):
                return problem
        return None

    async def _start(self, size: ModelSize, near: list[str]) -> Problem | None:
        cluster, model = self.cluster, self.model
        # One at a time, so that each placement sees those before it.
        async with cluster.placing:
            place = partial(self.placer.place, size, self.replicas.outdated(), near=near)
            # One that never gives way goes where there is room beside its predecessor, if there is any.
            beside = place(beside=True) if model.spec.sharing.always_awake else None
            placement = beside if isinstance(beside, Placement) else place()
            if isinstance(placement, Problem):
                return placement
            gpus, displaces = [cluster.gpus[name] for name in placement.gpus], isinstance(beside, Problem)
            on_cuda = gpus[0].status.device_kind == "cuda"
            injection = cluster.injections.on(gpus[0].status.node) if on_cuda else None
            if on_cuda and injection is None:
                return PROBING
            pod = builders.engine_pod(
                model,
                cluster.settings,
                cluster.release,
                cluster.control_key,
                size,
                placement,
                gpus,
                injection,
                displaces=displaces,
            )
            if refused := await cluster.create_pod(pod):
                return refused
        length, own = placement.footprint.max_model_len, size.cpu.max_model_len
        lowered = f", with maxModelLen lowered from {own} to {length} to fit" if length < own else ""
        message = f"a replica goes to GPU {' and '.join(placement.gpus)}{lowered}"
        await events.record(cluster.client, self.body, "Placed", message)
        return None

    def _fits_elsewhere(self, node: str | None = None) -> bool:
        size = None if self.obstacle or self.sizer.latest is None else self.sizer.latest.size
        choice = size and self.placer.place(size, self.replicas.outdated(), avoiding=node)
        return isinstance(choice, Placement)

    async def _delete(self, pod: Object, why: str) -> None:
        cluster = self.cluster
        await cluster.delete_pod(pod)
        await events.record(
            cluster.client, self.body, "Retired", f"Pod {pod['metadata']['name']} leaves: {why}"
        )
