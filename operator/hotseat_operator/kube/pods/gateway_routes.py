"""Leads a model's own Service to the gateways, which are in another namespace.

A selector cannot reach there, so the Service gets an EndpointSlice of ours. That names the gateways' Pods,
and the port on which they serve this model alone. `gateway/http/model_ports.py` is the other end.
"""

import zlib
from collections.abc import Mapping

from hotseat_operator.api.fields import GROUP
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.pod_status import is_leaving, is_ready
from hotseat_operator.kube.pods.guards import part_metadata
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import ENDPOINT_SLICES, Client, Object

# The chart's NetworkPolicy has the same range. It lies below the ports of outgoing connections.
PORTS = range(20000, 30000)
_SERVICE = "kubernetes.io/service-name"


class GatewayRoutes:
    """Owns which model has which port, and the queue of slices that must follow the gateways' Pods."""

    def __init__(
        self,
        client: Client,
        state: ClusterState,
        models: Mapping[str, ModelDeployment],
        model_queue: WorkQueue,
    ) -> None:
        """The caches must be full, since it finds in them the ports that earlier leaders gave out."""
        self.queue = WorkQueue()
        self._client = client
        self._state = state
        self._slices = state.gateway_slices
        self._models = models
        self._model_queue = model_queue
        # Each model's port, by its UID.
        self._ports: dict[str, int] = {}
        self._taken: set[int] = set()
        for model in models.values():
            self._take(model.metadata.uid or "", model.status.gateway_port)
        # A slice may be ahead of its model's status. It counts for less, as a tenant could write it.
        for each in self._slices.objects.values():
            self._take(labels.model_uid(each), _port_in(each))
        self._gateways: dict[str, list[str]] | None = None
        self._review_gateways()
        state.pods.subscribe(self._on_pod)
        state.leases.subscribe(self._on_lease)
        state.model_objects.subscribe(self._on_model)
        self._slices.subscribe(self._on_slice)

    def port_of(self, model: ModelDeployment) -> int | None:
        """A model gets its port when it is first routed, and keeps it. None also means that all are taken."""
        uid = model.metadata.uid or ""
        if uid not in self._ports and model.spec.routing == "gateway":
            # Each model begins its search elsewhere, so a port that has just come free is seldom the next.
            start = zlib.crc32(uid.encode())
            candidates = (PORTS[(start + step) % len(PORTS)] for step in range(len(PORTS)))
            self._take(uid, next((port for port in candidates if port not in self._taken), None))
        return self._ports.get(uid)

    async def lead(self, model: ModelDeployment, service: Object, port: int) -> None:
        """Gives the model's Service its slice. The Service must be the model's own."""
        metadata = part_metadata(model)
        existing = self._slices.objects.get(key_of({"metadata": metadata}))
        if existing and (labels.label(existing, _SERVICE), _port_in(existing)) == (model.service_name, port):
            return
        family = existing["addressType"] if existing else service["spec"]["ipFamilies"][0]
        marks, endpoints = self._endpoints(family)
        metadata["labels"] |= {_SERVICE: model.service_name, labels.SLICE_MANAGER: GROUP} | marks
        ports = [{"name": "http", "port": port, "protocol": "TCP"}]
        body = {"metadata": metadata, "addressType": family, "ports": ports, "endpoints": endpoints}
        self._slices.put(await self._client.apply(ENDPOINT_SLICES, body, labels.FIELD_MANAGER))

    async def withdraw(self, model: ModelDeployment) -> None:
        for each in self._slices.group(model.metadata.uid or ""):
            if each["metadata"]["namespace"] == model.metadata.namespace:
                await self._client.delete(ENDPOINT_SLICES, each)

    async def reconcile(self, key: str) -> None:
        """Has one slice name the gateways that are ready now."""
        if (existing := self._slices.objects.get(key)) is None:
            return
        marks, endpoints = self._endpoints(existing["addressType"])
        marked = [name for name in existing["metadata"]["labels"] if name.startswith(labels.GATEWAY_PREFIX)]
        if (set(marked), existing.get("endpoints") or []) != (set(marks), endpoints):
            metadata = {name: existing["metadata"][name] for name in ("namespace", "name", "uid")}
            metadata["labels"] = dict.fromkeys(marked) | marks
            patch = {"metadata": metadata, "endpoints": endpoints}
            self._slices.put(await self._client.merge(ENDPOINT_SLICES, patch))

    def _endpoints(self, family: str) -> tuple[dict[str, str], list[Object]]:
        """Returns a slice's endpoints, and the labels by which a gateway finds the slices that name it."""
        gateways = self._gateways or {}
        addresses = (each for own in gateways.values() for each in own if (":" in each) == (family == "IPv6"))
        endpoints: list[Object] = [{"addresses": [each], "conditions": {"ready": True}} for each in addresses]
        return {labels.GATEWAY_PREFIX + name: "" for name in gateways}, endpoints

    def _review_gateways(self) -> None:
        """After an uninstall, other Pods would get the gateways' addresses, and with them the requests."""
        gateways = {
            pod["metadata"]["name"]: [each["ip"] for each in pod["status"].get("podIPs", [])]
            for pod in self._state.gateway_pods()
            if is_ready(pod) and not (is_leaving(pod) or self._state.uninstall)
        }
        if gateways != self._gateways:
            self._gateways = gateways
            for key, _ in sorted(self._slices.objects.items(), key=lambda item: self._is_at_zero(item[1])):
                self.queue.add(key)

    def _is_at_zero(self, part: Object) -> bool:
        """Such a model is the least likely to get a request, so its slice is written last."""
        model = self._models.get(labels.model_key(part))
        return model is None or model.is_at_zero

    def _take(self, uid: str, port: int | None) -> None:
        if port is not None and port in PORTS and port not in self._taken and uid not in self._ports:
            self._ports[uid] = port
            self._taken.add(port)

    def _on_pod(self, pod: Object, gone: bool) -> None:
        if labels.label(pod, labels.ROLE) == labels.GATEWAY:
            self._review_gateways()

    def _on_lease(self, lease: Object, gone: bool) -> None:
        if lease["metadata"]["name"] == labels.UNINSTALLING:
            self._review_gateways()

    def _on_model(self, model: Object, gone: bool) -> None:
        if gone:
            self._taken.discard(self._ports.pop(model["metadata"]["uid"], 0))

    def _on_slice(self, body: Object, gone: bool) -> None:
        """Somebody may have changed it, or one of our own writes may have overtaken another."""
        model = self._models.get(labels.model_key(body))
        wanted = (model.service_name, self._ports.get(model.metadata.uid or "")) if model else None
        if model and (gone or (labels.label(body, _SERVICE), _port_in(body)) != wanted):
            self._model_queue.add(model.key)
        self.queue.add(key_of(body))


def _port_in(endpoint_slice: Object) -> int | None:
    return next((each.get("port") for each in endpoint_slice.get("ports") or []), None)
