"""Keeps a model's Service as it should be. One of that name that is not ours is never adopted."""

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.runtime.cache import ObjectCache, key_of
from hotseat_operator.kube.runtime.client import SERVICES, ApiError, Client, Object, refusal


async def expose(client: Client, services: ObjectCache, model: ModelDeployment) -> Problem | None:
    """Returns why the model has no Service."""
    wanted = builders.service(model)
    namespace, name = model.metadata.namespace, model.service_name
    for other in services.group(model.metadata.uid or ""):
        if other["metadata"]["namespace"] == namespace and other["metadata"]["name"] != name:
            await client.delete(SERVICES, other)
    try:
        existing = services.objects.get(key_of(wanted)) or await client.get(SERVICES, namespace, name)
        if existing is None:
            services.put(await client.create(SERVICES, wanted))
        elif labels.model_uid(existing) != model.metadata.uid:
            message = f"Service {name} belongs to something else. Delete it, or set spec.serviceName."
            return Problem("ServiceNameTaken", message)
        elif _routing(existing) != _routing(wanted):
            stale = dict.fromkeys(existing["spec"].get("selector", {}))
            spec = wanted["spec"] | {"selector": stale | wanted["spec"]["selector"]}
            services.put(await client.merge(SERVICES, {"metadata": wanted["metadata"], "spec": spec}))
    except ApiError as error:
        return refusal("Service", error)
    return None


def _routing(service: Object) -> object:
    spec = service["spec"]
    return spec.get("selector"), [(port["port"], port["targetPort"]) for port in spec.get("ports", [])]
