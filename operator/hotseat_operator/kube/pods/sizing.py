"""Learns a model's size from a short Pod. The result is kept in the model's status."""

import time

import msgspec

from hotseat_engine.contract import ModelSize, Problem, Sizing
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus
from hotseat_operator.control.placer import Placer
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import (
    has_finished,
    is_leaving,
    termination,
    trouble,
    unschedulable_for,
)
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.inputs import sizing_inputs
from hotseat_operator.kube.runtime.client import PODS, Object
from hotseat_operator.policy.lifecycle.sizing import retry_delay, sizing_from
from hotseat_operator.policy.lifecycle.status import SIZING

_MOST_NODES = 50


class Sizer:
    """For one reconcile of one model."""

    def __init__(self, cluster: Cluster, model: ModelDeployment, placer: Placer) -> None:
        self._cluster = cluster
        self._model = model
        self._placer = placer
        self._inputs = sizing_inputs(model)
        known = model.status.sizing
        # An upgrade has the model sized again, but must not move it to its branch's latest commit.
        self._earlier = known if known and known.inputs == self._inputs else None
        self._pinned = model.status.resolved_revision if self._earlier else None
        self.status = self._earlier if self._earlier and self._earlier.release == cluster.release else None

    @property
    def latest(self) -> SizingStatus | None:
        """It may be an earlier release's."""
        return self.status or self._earlier

    @property
    def revision(self) -> str | None:
        return size.revision if (size := self.size) else self._pinned

    @property
    def size(self) -> ModelSize | None:
        return self.status.size if self.status else None

    async def find(self) -> ModelSize | Problem:
        """The size, or why there is none yet. A failure stays in view while it is tried again."""
        if self.size is None and (problem := await self._advance()):
            return problem
        result = msgspec.convert(self.status.result, Sizing) if self.status else None
        return (result and (result.size or result.problem)) or SIZING

    async def clear(self) -> None:
        """Deletes the Pods that have had their say. Call it once the status has been written."""
        for pod in self._cluster.pods_of(self._model, "sizing"):
            needed = self._is_unread(pod) and self.size is None and self._model.spec.replicas
            if not needed and not is_leaving(pod):
                await self._cluster.client.delete(PODS, pod)

    async def _advance(self) -> Problem | None:
        cluster, model = self._cluster, self._model
        pod = next(filter(self._is_unread, cluster.pods_of(model, "sizing")), None)
        # A sidecar that something has injected keeps the Pod running after its work is done.
        if pod and (has_finished(pod) or termination(pod, builders.CONTAINER)):
            self._read(pod)
            return None
        if pod and unschedulable_for(pod) is None:
            return trouble(pod)
        if isinstance(nodes := self._placer.nodes(), Problem):
            return nodes
        nodes = nodes[:_MOST_NODES]
        if pod is None:
            wanted = builders.sizing_pod(model, cluster.settings, cluster.release, nodes, self._pinned)
            return await cluster.create_pod(wanted) if self._is_due() else None
        if labels.annotation(pod, labels.NODE) != ",".join(nodes):
            await cluster.client.delete(PODS, pod)
        return trouble(pod)

    def _is_due(self) -> bool:
        last = self.status
        return (
            last is None
            or last.generation != self._model.metadata.generation
            or (last.retry_at or 0) <= time.time()
        )

    def _is_unread(self, pod: Object) -> bool:
        read = self.status is not None and self.status.pod == pod["metadata"]["name"]
        made_from = (labels.annotation(pod, labels.INPUTS), labels.annotation(pod, labels.RELEASE))
        return made_from == (self._inputs, self._cluster.release) and not read and not is_leaving(pod)

    def _read(self, pod: Object) -> None:
        ended = termination(pod, builders.CONTAINER) or {}
        said = ended.get("message", "")
        complaint = said or pod["status"].get("message") or ended.get("reason", "")
        result = sizing_from(said, complaint, ended.get("exitCode", 1))
        failures = (self.status.failures if self.status else 0) + 1 if result.problem else 0
        self.status = SizingStatus(
            inputs=self._inputs,
            release=self._cluster.release,
            generation=self._model.metadata.generation,
            pod=pod["metadata"]["name"],
            result=msgspec.to_builtins(result),
            failures=failures,
            retry_at=int(time.time()) + retry_delay(result.problem, failures) if result.problem else None,
        )
