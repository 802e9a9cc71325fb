"""A model's PodDisruptionBudget and NetworkPolicy, where it has them."""

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.members import CONTROL_PORT
from hotseat_operator.kube.runtime.cache import ObjectCache, key_of
from hotseat_operator.kube.runtime.client import ApiError, Object, refusal
from hotseat_operator.policy.lifecycle.status import ReplicaFacts


async def guard(cluster: Cluster, model: ModelDeployment, replicas: list[ReplicaFacts]) -> Problem | None:
    budget = await _keep(cluster, cluster.budgets, model, _budget(model, replicas))
    policy = await _keep(cluster, cluster.network_policies, model, _network_policy(model, cluster.settings))
    return budget or policy


def _budget(model: ModelDeployment, replicas: list[ReplicaFacts]) -> Object | None:
    """All but one of its replicas must serve. A Pod is Ready while it still loads, so those are added.

    A single replica has none, since any would block a drain for ever. The gateway holds its requests.
    """
    if model.spec.replicas < 2:
        return None
    return {
        "selector": {"matchLabels": builders.engine_selector(model)},
        "minAvailable": model.spec.replicas
        - 1
        + sum(not each.ready and not each.trouble for each in replicas),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }


def _network_policy(model: ModelDeployment, settings: Settings) -> Object | None:
    policies = settings.network_policies
    if not policies.enabled:
        return None

    def ours(component: str) -> Object:
        chosen = {"app.kubernetes.io/name": "hotseat", "app.kubernetes.io/component": component}
        home = {"kubernetes.io/metadata.name": settings.namespace}
        return {"namespaceSelector": {"matchLabels": home}, "podSelector": {"matchLabels": chosen}}

    clients = [ours("gateway"), {"podSelector": {}}, *policies.engine_clients, *policies.scrapers]
    return {
        "podSelector": {"matchLabels": builders.engine_selector(model)},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [ours("operator")], "ports": [{"protocol": "TCP", "port": CONTROL_PORT}]},
            {"from": clients, "ports": [{"protocol": "TCP", "port": builders.HTTP_PORT}]},
        ],
    }


async def _keep(
    cluster: Cluster, cache: ObjectCache, model: ModelDeployment, spec: Object | None
) -> Problem | None:
    """Its name holds the model's UID, so it is nobody else's."""
    uid = model.metadata.uid or ""
    metadata = builders.metadata(model, "model") | {
        "name": f"{model.metadata.name[:200].rstrip('-.')}-{uid[:8]}"
    }
    existing = cache.objects.get(key_of({"metadata": metadata}))
    try:
        if spec is None and existing and labels.model_uid(existing) == uid:
            await cluster.client.delete(cache.kind, existing)
        elif spec and (existing is None or existing["spec"] != spec):
            cache.put(
                await cluster.client.apply(
                    cache.kind, {"metadata": metadata, "spec": spec}, labels.FIELD_MANAGER
                )
            )
    except ApiError as error:
        return refusal(cache.kind.name, error)
    return None
