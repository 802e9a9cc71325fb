"""A model's PodDisruptionBudget and NetworkPolicy, where it has them."""

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.records import CONTROL_PORT, HTTP_PORT
from hotseat_operator.kube.runtime.cache import ObjectCache, key_of
from hotseat_operator.kube.runtime.client import ApiError, Client, Object, refusal
from hotseat_operator.policy.lifecycle.status import ReplicaFacts, desired_replicas


async def guard(
    client: Client,
    state: ClusterState,
    settings: Settings,
    model: ModelDeployment,
    replicas: list[ReplicaFacts],
) -> Problem | None:
    """Returns why the model lacks one that it should have."""
    budget = await _keep(client, state.budgets, model, _budget(model, replicas))
    policy = await _keep(client, state.network_policies, model, _network_policy(model, settings))
    return budget or policy


def _budget(model: ModelDeployment, replicas: list[ReplicaFacts]) -> Object | None:
    """All replicas but one must serve. A Pod is Ready while it still loads, so those are added.

    A single replica has no budget, since any would block a drain for ever. The gateway holds its requests.
    """
    if (wanted := desired_replicas(model)) < 2:
        return None
    loading = sum(not replica.ready and not replica.trouble for replica in replicas)
    return {
        "selector": {"matchLabels": builders.engine_selector(model)},
        "minAvailable": wanted - 1 + loading,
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
            {"from": clients, "ports": [{"protocol": "TCP", "port": HTTP_PORT}]},
        ],
    }


def part_metadata(model: ModelDeployment) -> Object:
    """The name holds the model's UID, so an object of that name is ours."""
    name = f"{model.metadata.name[:200].rstrip('-.')}-{(model.metadata.uid or '')[:8]}"
    return builders.metadata(model, "model") | {"name": name}


async def _keep(
    client: Client, cache: ObjectCache, model: ModelDeployment, spec: Object | None
) -> Problem | None:
    """Applies the object, or deletes it if `spec` is None."""
    uid, metadata = model.metadata.uid or "", part_metadata(model)
    existing = cache.objects.get(key_of({"metadata": metadata}))
    try:
        if spec is None and existing and labels.model_uid(existing) == uid:
            await client.delete(cache.kind, existing)
        elif spec and (existing is None or existing["spec"] != spec):
            cache.put(
                await client.apply(cache.kind, {"metadata": metadata, "spec": spec}, labels.FIELD_MANAGER)
            )
    except ApiError as error:
        return refusal(cache.kind.name, error)
    return None
