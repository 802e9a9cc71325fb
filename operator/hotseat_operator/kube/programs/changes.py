"""What follows from each change in the cluster or the fleet: the fleet is told, and reconciles are queued."""

from typing import NamedTuple

from hotseat_engine.contract import Crash, Problem, Report
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.gpu_access.detection import AGENT
from hotseat_operator.kube.gpu_access.injection import runtime_class
from hotseat_operator.kube.objects import heartbeats, labels
from hotseat_operator.kube.objects.cluster_state import STATUS_DELAY_SECONDS, Cluster
from hotseat_operator.kube.objects.pod_status import has_ended, is_leaving
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.pods.members import member_of
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.cordon import eviction


class _Fitness(NamedTuple):
    """The part of a replica's report that its model's conditions follow."""

    loaded: bool = False
    problem: Problem | None = None
    crashes: tuple[Crash, ...] = ()

    @classmethod
    def of(cls, report: Report | None, lateness: Problem | None) -> "_Fitness":
        return cls(report.loaded, report.problem or lateness, report.crashes) if report else cls()


class Changes:
    """It listens to the cluster's mirrors, so make it before anything feeds them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._fitness: dict[str, _Fitness] = {}
        cluster.nodes.listener = self._node_changed
        cluster.runtime_classes.listener = self._runtime_class_changed
        cluster.gpu_objects.listener = self._gpu_changed
        cluster.model_objects.listener = self._model_changed
        cluster.pods.listener = self._pod_changed
        cluster.leases.listener = self._lease_changed
        for parts in (cluster.services, cluster.budgets, cluster.network_policies):
            parts.listener = self._part_changed

    def heard(self, gpu: str, replicas: list[str]) -> None:
        """The fleet's listener. A swap is routine, and a replica that gets ready or has trouble is not."""
        cluster = self._cluster
        cluster.gpu_queue.add_routine(gpu, STATUS_DELAY_SECONDS)
        if gpu in cluster.gpus and not cluster.gpus[gpu].status.conditions:
            cluster.gpu_queue.add(gpu, STATUS_DELAY_SECONDS)
        for replica in replicas:
            if (pod := cluster.pods.objects.get(replica)) is None:
                continue
            report, before = cluster.fleet.report(replica), self._fitness.get(replica, _Fitness())
            now = self._fitness[replica] = _Fitness.of(report, cluster.fleet.problem(replica))
            add = cluster.model_queue.add_routine if now == before else cluster.model_queue.add
            add(labels.model_key(pod), STATUS_DELAY_SECONDS)
            for name in labels.gpus(pod) if now.crashes != before.crashes else ():
                cluster.gpu_queue.add(name, STATUS_DELAY_SECONDS)

    def _node_changed(self, body: Object, gone: bool) -> None:
        cluster, name = self._cluster, body["metadata"]["name"]
        if gone:
            cluster.heartbeats.forget(name)
            cluster.injections.forget(name)
        self._choose_runtime_class()
        cluster.node_changed(name)

    def _runtime_class_changed(self, body: Object, gone: bool) -> None:
        self._choose_runtime_class()
        for node in self._cluster.nodes.objects:
            self._cluster.node_queue.add(node)

    def _choose_runtime_class(self) -> None:
        cluster, nodes = self._cluster, self._cluster.nodes.objects
        chosen = runtime_class(cluster.settings.gpu, cluster.runtime_classes.objects, nodes.values())
        if chosen != cluster.injections.runtime_class:
            cluster.injections.runtime_class = chosen
            cluster.agent_queue.add(AGENT)
            for node in nodes:
                cluster.node_changed(node)

    def _gpu_changed(self, body: Object, gone: bool) -> None:
        cluster = self._cluster
        gpu = SharedGPU.model_validate(body)
        name, before = gpu.metadata.name, cluster.gpus.get(gpu.metadata.name)
        if gone or not gpu.status.uuid:
            cluster.gpus.pop(name, None)
            cluster.fleet.drop_gpu(name)
        else:
            cluster.gpus[name] = gpu
            cluster.injections.recall(gpu.status.node, gpu.status.injection)
            cluster.fleet.set_gpu(name, gpu.status.capacity_bytes, eviction(gpu))
            if before is None or _besides_turns(before) != _besides_turns(gpu):
                cluster.gpu_queue.add(name, STATUS_DELAY_SECONDS)
                # The node's probe may have been waiting for a healthy GPU.
                cluster.node_queue.add(gpu.status.node)
        if before and before.fault and (gone or (gpu.fault, gpu.spec) != (before.fault, before.spec)):
            # The breaker may have closed.
            for other in (other for other, each in cluster.gpus.items() if each.fault):
                cluster.gpu_queue.add(other, STATUS_DELAY_SECONDS)
        cluster.offer_changed(name)

    def _model_changed(self, body: Object, gone: bool) -> None:
        cluster = self._cluster
        key = key_of(body)
        before, model = cluster.models.get(key), None if gone or is_leaving(body) else parse_model(body)
        if model:
            affected = cluster.admission.put(model, body["metadata"]["creationTimestamp"])
        else:
            affected = cluster.admission.remove(key)
            cluster.shunned.pop(key, None)
        for each in filter(None, [model or before, *map(cluster.models.get, affected)]):
            cluster.model_queue.add(each.key)
            for pod in cluster.pods_of(each, "engine"):
                self._enrol(pod, gone=False)

    def _pod_changed(self, pod: Object, gone: bool) -> None:
        role = labels.label(pod, labels.ROLE)
        if role in labels.NODE_ROLES:
            self._cluster.node_changed(labels.annotation(pod, labels.NODE))
            return
        if role == "engine":
            self._enrol(pod, gone=gone)
        self._cluster.model_queue.add(labels.model_key(pod))

    def _enrol(self, pod: Object, *, gone: bool) -> None:
        cluster = self._cluster
        cluster.unsettled.update(labels.gpus(pod))
        if has_ended(pod):
            cluster.platform.saw_end(pod["metadata"]["uid"])
        if gone or has_ended(pod):
            self._drop(pod)
        else:
            model, known = cluster.models.get(labels.model_key(pod)), cluster.fleet.member(key_of(pod))
            cluster.fleet.set_member(member_of(pod, model, known, cluster.control_key))

    def _drop(self, pod: Object) -> None:
        cluster, name = self._cluster, key_of(pod)
        cluster.fleet.drop_member(name)
        cluster.told_crashes.pop(name, None)
        self._fitness.pop(name, None)
        for gpu in labels.gpus(pod):
            cluster.gpu_queue.add(gpu, STATUS_DELAY_SECONDS)
            # A neighbour may have been waiting for its place, or for its turn to be upgraded.
            arbiter = cluster.fleet.arbiters.get(gpu)
            for seat in arbiter.states.values() if arbiter else ():
                cluster.model_queue.add(seat.member.model or "", STATUS_DELAY_SECONDS)

    def _part_changed(self, part: Object, gone: bool) -> None:
        self._cluster.model_queue.add(labels.model_key(part))

    def _lease_changed(self, lease: Object, gone: bool) -> None:
        cluster = self._cluster
        if lease["metadata"]["name"] == labels.UNINSTALLING:
            cluster.review_models()
        elif labels.label(lease, labels.ROLE) == heartbeats.ROLE:
            if not gone and cluster.heartbeats.hear(lease):
                cluster.node_changed(labels.annotation(lease, labels.NODE))
        elif gone and (arbiter := cluster.fleet.arbiters.get(lease["metadata"]["name"])):
            arbiter.doubt()


def _besides_turns(gpu: SharedGPU) -> object:
    status = gpu.status.model_copy(update={"holder": None, "transitions": 0, "bookings": []})
    return gpu.metadata, gpu.spec, status
