"""A model's engine Pods as they stand now: which are current, and what is known of each."""

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import base_url, is_leaving, is_ready, trouble
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.inputs import engine_inputs
from hotseat_operator.kube.pods.members import bounds
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.cordon import eviction, sickest
from hotseat_operator.policy.lifecycle.rollout import Standing
from hotseat_operator.policy.lifecycle.status import ReplicaFacts


class Replicas:
    def __init__(self, cluster: Cluster, model: ModelDeployment) -> None:
        self._cluster = cluster
        self._model = model
        self._inputs = engine_inputs(model)
        self._served = {each.pod for each in model.status.replicas if each.has_served}

    def staying(self) -> list[Object]:
        return [pod for pod in self._cluster.pods_of(self._model, "engine") if not is_leaving(pod)]

    def outdated(self) -> list[Object]:
        return [pod for pod in self.staying() if not self.is_current(pod)]

    def is_current(self, pod: Object) -> bool:
        return self.is_apt(pod) and not self._cluster.is_of_another_release(pod)

    def is_apt(self, pod: Object) -> bool:
        """It is current, or would be but for an upgrade."""
        gpus = list(filter(None, map(self._cluster.in_service, labels.gpus(pod))))
        return (
            labels.annotation(pod, labels.INPUTS) == self._inputs
            and labels.annotation(pod, labels.DEVICE) == ",".join(map(builders.device_flag, gpus))
            and all(self._model.spec.gpu.selector.matches(gpu.metadata.labels) for gpu in gpus)
            and not self._cluster.mover.moves(key_of(pod))
        )

    def facts(self, pod: Object) -> ReplicaFacts:
        cluster, key, (gpu, *others) = self._cluster, key_of(pod), labels.gpus(pod)
        evicted = any(eviction(cluster.gpus[each]) for each in (gpu, *others) if each in cluster.gpus)
        report = cluster.fleet.report(key)
        # A node that only the API server has lost makes its Pods look unready, and they serve all the same.
        up = is_ready(pod) or (report is not None and cluster.is_cut_off(gpu))
        return ReplicaFacts(
            name=pod["metadata"]["name"],
            gpu=gpu,
            others=tuple(others),
            url=base_url(pod, builders.HTTP_PORT) if up and not evicted else None,
            report=report,
            grant=cluster.fleet.grant(gpu, key),
            current=self.is_current(pod),
            trouble=trouble(pod) or cluster.fleet.trouble(key),
            lateness=cluster.fleet.problem(key),
            has_served=pod["metadata"]["name"] in self._served,
        )

    def standing(self, pod: Object) -> Standing:
        facts, gpus = self.facts(pod), list(map(self._cluster.pooled, labels.gpus(pod)))
        # Only once its engine is up, so that a bad image or a failed download costs the old one nothing.
        crowds = bounds(pod).displaces and facts.report is not None and facts.report.demand.load
        return Standing.of(facts, sickest(filter(None, gpus)) if all(gpus) else None, crowds=crowds)
