"""Passes each change in the operator's caches on: to the controllers, or to the reconcile of a node."""

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.kube.gpu_access.detection import AGENT
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.objects import labels, wakes
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.heartbeats import ROLE as AGENT_ROLE
from hotseat_operator.kube.objects.heartbeats import Heartbeats
from hotseat_operator.kube.objects.pod_status import has_ended, is_leaving
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.pods.control_key import ControlKeys
from hotseat_operator.kube.pods.platform import ClusterPlatform
from hotseat_operator.kube.pods.records import record_of
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object


class Changes:
    """The operator's event handlers, one for each cache. It owns the queues of the nodes and the agent.

    Read `control/triggers.py` next.
    """

    def __init__(
        self,
        state: ClusterState,
        triggers: Triggers,
        admission: Admission,
        fleet: Fleet,
        platform: ClusterPlatform,
        heartbeats: Heartbeats,
        injections: Injections,
        keys: ControlKeys,
    ) -> None:
        self.node_queue, self.agent_queue = WorkQueue(), WorkQueue()
        self._state = state
        self._triggers = triggers
        self._models = admission.models
        self._fleet = fleet
        self._platform = platform
        self._heartbeats = heartbeats
        self._injections = injections
        self._keys = keys
        state.nodes.subscribe(self._on_node)
        state.runtime_classes.subscribe(self._on_runtime_class)
        state.gpu_objects.subscribe(self._on_gpu)
        state.model_objects.subscribe(self._on_model)
        state.pods.subscribe(self._on_pod)
        state.leases.subscribe(self._on_lease)
        for parts in (state.services, state.budgets, state.network_policies):
            parts.subscribe(self._on_part)

    def node_changed(self, node: str) -> None:
        """Queues the node and its GPUs."""
        self.node_queue.add(node)
        for name, gpu in self._state.gpus.items():
            if gpu.status.node == node:
                self._triggers.gpu_queue.add(name)
                self._triggers.refresh_gpu(name)

    def _on_node(self, body: Object, gone: bool) -> None:
        name = body["metadata"]["name"]
        if gone:
            self._heartbeats.forget(name)
            self._injections.forget(name)
        self._choose_runtime_class()
        self.node_changed(name)

    def _on_runtime_class(self, body: Object, gone: bool) -> None:
        self._choose_runtime_class()
        for node in self._state.nodes.objects:
            self.node_queue.add(node)

    def _choose_runtime_class(self) -> None:
        nodes = self._state.nodes.objects
        if self._injections.choose_runtime_class(self._state.runtime_classes.objects, nodes.values()):
            self.agent_queue.add(AGENT)
            for node in nodes:
                self.node_changed(node)

    def _on_gpu(self, body: Object, gone: bool) -> None:
        if gpu := self._state.gpus.get(key_of(body)):
            self._injections.recall(gpu.status.node, gpu.status.injection)
        if self._triggers.gpu_changed(key_of(body)) and gpu:
            # The node's probe may have been waiting for a healthy GPU.
            self.node_queue.add(gpu.status.node)

    def _on_model(self, body: Object, gone: bool) -> None:
        affected: list[ModelDeployment]
        if model := None if gone or is_leaving(body) else parse_model(body):
            affected = self._triggers.put_model(model, body["metadata"]["creationTimestamp"])
        else:
            before = self._models.get(key_of(body))
            affected = [*([before] if before else []), *self._triggers.remove_model(key_of(body))]
        # Their replicas take turns on other terms now.
        for model in affected:
            for pod in self._state.pods_of(model, "engine"):
                self._on_engine(pod, gone=False)

    def _on_pod(self, pod: Object, gone: bool) -> None:
        role = labels.label(pod, labels.ROLE)
        if role in labels.NODE_ROLES:
            self.node_changed(labels.annotation(pod, labels.NODE))
        elif role == "engine":
            self._on_engine(pod, gone=gone)
        elif role != labels.GATEWAY:
            self._on_part(pod, gone)

    def _on_engine(self, pod: Object, *, gone: bool) -> None:
        model, known = self._models.get(labels.model_key(pod)), self._fleet.replica(key_of(pod))
        replica = record_of(pod, model, self._keys.ring, known)
        if has_ended(pod):
            self._platform.saw_end(replica.uid)
        if gone or has_ended(pod):
            self._triggers.remove_replica(replica)
        else:
            self._triggers.put_replica(replica)

    def _on_part(self, part: Object, gone: bool) -> None:
        self._triggers.model_queue.add(labels.model_key(part))

    def _on_lease(self, lease: Object, gone: bool) -> None:
        if lease["metadata"]["name"] == wakes.NAME:
            # Gateways write it, so it is believed in nothing else, whatever its labels say.
            return
        if lease["metadata"]["name"] == labels.UNINSTALLING:
            self._triggers.review_models()
        elif labels.label(lease, labels.ROLE) == AGENT_ROLE:
            if not gone and self._heartbeats.hear(lease):
                self.node_changed(labels.annotation(lease, labels.NODE))
        elif gone:
            self._fleet.doubt_lease(lease["metadata"]["name"])
