"""Finds out how NVIDIA's software is set up: the agent's runtime class, and each node's way of injection."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from hotseat_engine.contract import Problem
from hotseat_operator.api.pod_template import merged
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.nodes import is_draining
from hotseat_operator.kube.gpu_access.probe import probe_pod, read_probe
from hotseat_operator.kube.gpu_access.reservation import reservation_of
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState, PodWriter
from hotseat_operator.kube.objects.pod_status import is_leaving, trouble, unschedulable_for
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import DAEMON_SETS, ApiError, Client, Object, refusal
from hotseat_operator.policy.cordon import takes_replicas
from hotseat_shared.backoff import Backoff

AGENT = "hotseat-agent"
_BACKOFF = Backoff(2.0, 120.0)
# The agent's class is checked again at this interval, since a tool that replaces the DaemonSet drops it.
_AGENT_REVIEW_SECONDS = 60.0


async def reconcile_agent(client: Client, settings: Settings, injections: Injections, name: str) -> float:
    """Gives the agent's DaemonSet its runtime class. The chart cannot know whether that exists."""
    runtime_class = "" if settings.pool.cpu_devices else injections.runtime_class
    if (present := await client.get(DAEMON_SETS, settings.namespace, name)) and _keeps(
        present, runtime_class
    ):
        return _AGENT_REVIEW_SECONDS
    template = {"spec": {"runtimeClassName": runtime_class} if runtime_class else {}}
    body = {"metadata": {"namespace": settings.namespace, "name": name}, "spec": {"template": template}}
    await client.apply(DAEMON_SETS, body, labels.FIELD_MANAGER)
    return _AGENT_REVIEW_SECONDS


def _keeps(daemon_set: Object, runtime_class: str) -> bool:
    """A class that only Helm has set would go at its next upgrade, so the operator has to own it too."""
    managers = {entry["manager"] for entry in daemon_set["metadata"].get("managedFields", ())}
    is_ours = labels.FIELD_MANAGER in managers or not runtime_class
    return is_ours and daemon_set["spec"]["template"]["spec"].get("runtimeClassName", "") == runtime_class


@dataclass(frozen=True)
class Detector:
    """Runs a probe Pod on each node that needs one, and records what it finds in `injections`.

    It owns the back-off of each node whose probe fails. Read `probe.py` next.
    """

    pods: PodWriter
    state: ClusterState
    settings: Settings
    # The owner reference of the Pods.
    owner: Object
    injections: Injections
    node_changed: Callable[[str], None]
    # For each node whose probe has failed: how often in a row, and when it may be tried again.
    _failures: dict[str, tuple[int, float]] = field(default_factory=dict, init=False)

    async def reconcile(self, name: str) -> float | None:
        node, pod = self.state.nodes.objects.get(name), next(iter(self.state.pods_on(name, "probe")), None)
        uuid = self._gpu_to_probe(name) if node and self.injections.needs_probe(name) else None
        if pod and is_leaving(pod):
            return None
        if pod and (node is None or uuid is None or not self._is_current(pod, uuid)):
            await self.pods.delete(pod)
        elif pod and node and uuid:
            await self._read(pod, node, uuid)
        elif node and uuid and not is_draining(node):
            pause = self._failures.get(name, (0, 0.0))[1] - time.monotonic()
            return pause if pause > 0 else await self._start(name, uuid)
        return None

    def _gpu_to_probe(self, node: str) -> str | None:
        """Returns the UUID of a healthy, reserved GPU on the node."""
        gpus = [gpu for gpu in self.state.gpus.values() if gpu.status.node == node and takes_replicas(gpu)]
        return min((gpu.status.uuid for gpu in gpus if reservation_of(self.state, gpu)), default=None)

    def _is_current(self, pod: Object, uuid: str) -> bool:
        made_for = (labels.annotation(pod, labels.DEVICE), pod["spec"].get("runtimeClassName", ""))
        return made_for == (uuid, self.injections.runtime_class)

    async def _start(self, node: str, uuid: str) -> float | None:
        metadata = labels.on_node(node, "probe", f"hotseat-probe-{node}", self.owner)
        pod = probe_pod(self.settings, node, uuid, self.injections.candidates)
        pod = merged(pod, {"metadata": merged(metadata, {"annotations": {labels.DEVICE: uuid}})})
        try:
            await self.pods.create(pod)
        except ApiError as error:
            return self._fail(node, refusal("Probe", error, f"the probe Pod for node {node}"))
        return None

    async def _read(self, pod: Object, node: Object, uuid: str) -> None:
        name = node["metadata"]["name"]
        finding = read_probe(pod, node, uuid, self.injections.candidates)
        if finding is None and unschedulable_for(pod) is not None:
            finding = trouble(pod)
        if finding is None:
            return
        await self.pods.delete(pod)
        if isinstance(finding, Problem):
            self._fail(name, finding)
            return
        self._failures.pop(name, None)
        known = self.injections.on(name)
        self.injections.record(name, finding.injection)
        self.node_changed(name)
        if finding.injection != known:
            message = f"engines get their GPUs as with gpu.injection={finding.injection.method}"
            await events.record(self.pods.client, node, "InjectionDetected", message)

    def _fail(self, node: str, problem: Problem) -> float:
        failures = self._failures.get(node, (0, 0.0))[0] + 1
        pause = _BACKOFF.delay(failures)
        self._failures[node] = (failures, time.monotonic() + pause)
        self.injections.record(node, problem)
        self.node_changed(node)
        return pause
