"""Finds out how NVIDIA's software is set up: the agent's runtime class, and each node's way of injection."""

import time

from hotseat_engine.contract import Problem
from hotseat_operator.api.pod_template import merged
from hotseat_operator.kube.gpu_access.nodes import is_draining
from hotseat_operator.kube.gpu_access.probe import probe_pod, read_probe
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import is_leaving, trouble, unschedulable_for
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import DAEMON_SETS, PODS, ApiError, Object, refusal
from hotseat_operator.policy.cordon import takes_replicas

AGENT = "hotseat-agent"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 120.0
# Something that replaces the DaemonSet whole takes the class out again.
_AGENT_REVIEW_SECONDS = 60.0


async def reconcile_agent(cluster: Cluster, _: str) -> float:
    """Gives the agent its runtime class. The chart cannot know whether that exists."""
    name = "" if cluster.settings.pool.cpu_devices else cluster.injections.runtime_class
    spec = {"runtimeClassName": name} if name else {}
    metadata = {"namespace": cluster.settings.namespace, "name": AGENT}
    await cluster.client.apply(
        DAEMON_SETS, {"metadata": metadata, "spec": {"template": {"spec": spec}}}, labels.FIELD_MANAGER
    )
    return _AGENT_REVIEW_SECONDS


class Detector:
    """Runs a probe Pod on each node that needs one, and records what it finds in `cluster.injections`."""

    def __init__(self, cluster: Cluster, owner: Object) -> None:
        self._cluster = cluster
        self._owner = owner
        # For each node whose probe has failed: its last pause, and when that ends.
        self._backoff: dict[str, tuple[float, float]] = {}

    async def reconcile(self, name: str) -> float | None:
        cluster, injections = self._cluster, self._cluster.injections
        node, pod = cluster.nodes.objects.get(name), next(iter(cluster.pods_on(name, "probe")), None)
        uuid = self._gpu_to_probe(name) if node and injections.needs_probe(name) else None
        if pod and is_leaving(pod):
            return None
        if pod and (node is None or uuid is None or not self._is_current(pod, uuid)):
            await cluster.delete_pod(pod)
        elif pod and node and uuid:
            await self._read(pod, node, uuid)
        elif node and uuid and not is_draining(node):
            pause = self._backoff.get(name, (0.0, 0.0))[1] - time.monotonic()
            return pause if pause > 0 else await self._start(name, uuid)
        return None

    def _gpu_to_probe(self, node: str) -> str | None:
        """A healthy one that is ours."""
        cluster = self._cluster
        gpus = [gpu for gpu in cluster.gpus.values() if gpu.status.node == node and takes_replicas(gpu)]
        return min((gpu.status.uuid for gpu in gpus if cluster.reservation(gpu)), default=None)

    def _is_current(self, pod: Object, uuid: str) -> bool:
        made_for = (labels.annotation(pod, labels.DEVICE), pod["spec"].get("runtimeClassName", ""))
        return made_for == (uuid, self._cluster.injections.runtime_class)

    async def _start(self, node: str, uuid: str) -> float | None:
        cluster = self._cluster
        metadata = labels.on_node(node, "probe", f"hotseat-probe-{node}", self._owner)
        pod = probe_pod(cluster.settings, node, uuid, cluster.injections.candidates)
        pod = merged(pod, {"metadata": merged(metadata, {"annotations": {labels.DEVICE: uuid}})})
        try:
            cluster.pods.put(await cluster.client.create(PODS, pod))
        except ApiError as error:
            return self._fail(node, refusal("Probe", error, f"the probe Pod for node {node}"))
        return None

    async def _read(self, pod: Object, node: Object, uuid: str) -> None:
        cluster, name = self._cluster, node["metadata"]["name"]
        finding = read_probe(pod, node, uuid, cluster.injections.candidates)
        if finding is None and unschedulable_for(pod) is not None:
            finding = trouble(pod)
        if finding is None:
            return
        await cluster.delete_pod(pod)
        if isinstance(finding, Problem):
            self._fail(name, finding)
            return
        self._backoff.pop(name, None)
        known = cluster.injections.on(name)
        cluster.injections.record(name, finding.injection)
        cluster.node_changed(name)
        if finding.injection != known:
            message = f"engines get their GPUs as with gpu.injection={finding.injection.method}"
            await events.record(cluster.client, node, "InjectionDetected", message)

    def _fail(self, node: str, problem: Problem) -> float:
        pause = min(2 * self._backoff.get(node, (_FIRST_PAUSE_SECONDS / 2, 0.0))[0], _LONGEST_PAUSE_SECONDS)
        self._backoff[node] = (pause, time.monotonic() + pause)
        self._cluster.injections.record(node, problem)
        self._cluster.node_changed(node)
        return pause
