"""Keeps a model's Service as it should be. One of that name that is not ours is never adopted."""

from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.gateway_routes import PORTS, GatewayRoutes
from hotseat_operator.kube.runtime.cache import ObjectCache, key_of
from hotseat_operator.kube.runtime.client import SERVICES, ApiError, Client, Object, refusal

# The gateways have this long to open a model's port, before a Service that is in use leads there.
_OPENING_SECONDS = 1.0
_NO_PORT = Problem(
    "NoGatewayPort",
    f"the gateways have ports for the Services of {len(PORTS)} models, and all are taken. "
    "Set serviceRouting: direct, or delete a model.",
)


@dataclass(frozen=True)
class Services:
    client: Client
    cache: ObjectCache
    routes: GatewayRoutes
    model_queue: WorkQueue

    async def expose(self, model: ModelDeployment) -> Problem | None:
        """Returns why the model has no Service, or none that leads where it should."""
        try:
            service = await self._own_service(model)
        except ApiError as error:
            return refusal("Service", error)
        if service is None:
            await self.routes.withdraw(model)
            advice = "Delete it, or set spec.serviceName."
            return Problem(
                "ServiceNameTaken", f"Service {model.service_name} belongs to something else. {advice}"
            )
        # When the routing changes, the new way opens before the old one closes.
        if model.spec.routing == "direct":
            problem = await self._select(model, service)
            await self.routes.withdraw(model)
            return problem
        if (port := self.routes.port_of(model)) is None:
            return _NO_PORT
        if port != model.status.gateway_port and model.status.replicas:
            self.model_queue.add(model.key, _OPENING_SECONDS)
            return None
        try:
            await self.routes.lead(model, service, port)
        except ApiError as error:
            return refusal("EndpointSlice", error)
        return await self._select(model, service)

    async def _own_service(self, model: ModelDeployment) -> Object | None:
        """Makes it if it is missing. Returns None if another has its name."""
        client, wanted = self.client, _service(model)
        namespace, name = model.metadata.namespace, model.service_name
        for other in self.cache.group(model.metadata.uid or ""):
            if other["metadata"]["namespace"] == namespace and other["metadata"]["name"] != name:
                await client.delete(SERVICES, other)
        existing = self.cache.objects.get(key_of(wanted)) or await client.get(SERVICES, namespace, name)
        if existing is None:
            self.cache.put(existing := await client.create(SERVICES, wanted))
        return existing if labels.model_uid(existing) == model.metadata.uid else None

    async def _select(self, model: ModelDeployment, existing: Object) -> Problem | None:
        if _routing(existing) != _routing(wanted := _service(model)):
            stale = dict.fromkeys(existing["spec"].get("selector", {}))
            spec = wanted["spec"] | {"selector": stale | wanted["spec"]["selector"]}
            try:
                self.cache.put(
                    await self.client.merge(SERVICES, {"metadata": wanted["metadata"], "spec": spec})
                )
            except ApiError as error:
                return refusal("Service", error)
        return None


def _service(model: ModelDeployment) -> Object:
    service = builders.service(model)
    if model.spec.routing == "gateway":
        # This selects no Pod. If the selector were removed, Kubernetes would leave the engines' endpoints.
        service["spec"]["selector"] |= {labels.ROLE: labels.GATEWAY}
    return service


def _routing(service: Object) -> object:
    spec = service["spec"]
    return spec.get("selector"), [(port["port"], port["targetPort"]) for port in spec.get("ports", [])]
