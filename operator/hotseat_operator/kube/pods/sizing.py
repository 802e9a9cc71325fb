"""Runs `hotseat-engine size` in a short Pod, which leaves its result in its termination message."""

from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus
from hotseat_operator.control.runtime import SizingRequest, SizingResult
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState, PodWriter
from hotseat_operator.kube.objects.pod_status import (
    has_finished,
    is_leaving,
    termination,
    trouble,
    unschedulable_for,
)
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.memory import pod_refusal
from hotseat_operator.kube.pods.resources import SIZING_NEEDS, NamespaceLimits
from hotseat_operator.kube.pods.storage import Storage
from hotseat_operator.kube.runtime.client import PODS, ApiError, Object
from hotseat_operator.policy.lifecycle.inputs import sizing_inputs
from hotseat_operator.policy.lifecycle.sizing import sizing_from

_MOST_NODES = 50


@dataclass(frozen=True)
class SizingPods:
    pods: PodWriter
    state: ClusterState
    settings: Settings
    release: str
    storage: Storage

    async def advance(self, model: ModelDeployment, request: SizingRequest) -> SizingResult | Problem | None:
        """See `Runtime.size`."""
        pods = self.state.pods_of(model, "sizing")
        pod = next((pod for pod in pods if self._is_unread(pod, model, request.last_job)), None)
        # A sidecar that something has injected keeps the Pod running after its work is done.
        if pod and (has_finished(pod) or termination(pod, builders.CONTAINER)):
            return _result(pod)
        if pod and unschedulable_for(pod) is None:
            return trouble(pod)
        if isinstance(nodes := request.nodes(), Problem):
            return nodes
        nodes = nodes[:_MOST_NODES]
        if pod:
            if labels.annotation(pod, labels.NODE) != ",".join(nodes):
                await self.pods.client.delete(PODS, pod)
            return trouble(pod)
        if request.is_due:
            cache_size = await self.storage.cache_size(model, self.state.pods.objects.values())
            pod = builders.sizing_pod(model, self.settings, self.release, nodes, request.commit, cache_size)
            limits = await NamespaceLimits.read(self.pods.client, model.metadata.namespace)
            try:
                await self.pods.create(limits.fit(pod, SIZING_NEEDS, fixed={}))
            except ApiError as error:
                return pod_refusal(model, error)
        return None

    async def clear(self, model: ModelDeployment, stored: SizingStatus | None) -> None:
        """Deletes the Pods that are no longer needed. `stored` must have been written to the status."""
        last = stored if stored and stored.release == self.release else None
        for pod in self.state.pods_of(model, "sizing"):
            unread = self._is_unread(pod, model, last.pod if last else None)
            needed = unread and not (last and last.size) and model.spec.replicas
            if not needed and not is_leaving(pod):
                await self.pods.client.delete(PODS, pod)

    def _is_unread(self, pod: Object, model: ModelDeployment, last_job: str | None) -> bool:
        made_from = (labels.annotation(pod, labels.INPUTS), labels.annotation(pod, labels.RELEASE))
        current = made_from == (sizing_inputs(model), self.release)
        return current and pod["metadata"]["name"] != last_job and not is_leaving(pod)


def _result(pod: Object) -> SizingResult:
    ended = termination(pod, builders.CONTAINER) or {}
    said = ended.get("message", "")
    complaint = said or pod["status"].get("message") or ended.get("reason", "")
    return SizingResult(pod["metadata"]["name"], sizing_from(said, complaint, ended.get("exitCode", 1)))
