"""The arbiter's platform in a cluster: Leases for the ledgers, and Pods for who is alive."""

from collections.abc import Callable

from hotseat_operator.api.shared_gpu import SharedGPU, label_value
from hotseat_operator.arbiter.platform import Lease
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.pod_status import has_ended
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import GPUS, LEASES, PODS, ApiError, Client, Object, lease_time
from hotseat_operator.kube.runtime.metrics import LEASE_WRITES

_REMEMBERED_ENDS = 10_000


class ClusterPlatform:
    """Stores each ledger in an annotation of a Lease, and remembers the Pods that were seen to end."""

    def __init__(self, client: Client, settings: Settings, gpu: Callable[[str], SharedGPU | None]) -> None:
        self._client = client
        self._namespace = settings.namespace
        self._watched = settings.watch_namespaces
        self._gpu = gpu
        self._seen_to_end: dict[str, None] = {}

    async def read(self, gpu: str) -> Lease:
        body = await self._client.get(LEASES, self._namespace, gpu)
        if body is None:
            metadata = {
                "labels": {labels.ROLE: "ledger"},
                "ownerReferences": [GPUS.reference(gpu, self._owner(gpu).metadata.uid)],
            }
            body = await self._client.create(LEASES, {"metadata": self._named(gpu) | metadata})
        return _lease(body)

    async def write(self, gpu: str, lease: Lease) -> Lease:
        # A patch, unlike an update, cannot make a Lease that was deleted.
        metadata = {
            "uid": lease.uid,
            "resourceVersion": lease.version,
            "annotations": {labels.LEDGER: lease.ledger},
        }
        spec = {
            "holderIdentity": lease.holder,
            "leaseTransitions": lease.transitions,
            "renewTime": lease_time(),
        }
        with LEASE_WRITES.time():
            return _lease(
                await self._client.merge(LEASES, {"metadata": self._named(gpu) | metadata, "spec": spec})
            )

    async def alive(self, gpu: str) -> dict[str, str]:
        selector = f"{labels.ROLE}=engine,{labels.NODE}={label_value(self._owner(gpu).status.node)}"
        pods = await self._client.list_in(PODS, self._watched, selector)
        on_it = [pod for pod in pods if gpu in labels.gpus(pod) and not has_ended(pod)]
        return {key_of(pod): pod["metadata"]["uid"] for pod in on_it}

    def ended(self, gpu: str, uid: str) -> bool:
        """A Pod that vanished may have been force-deleted and run on, so its node's agent must attest."""
        resource = self._gpu(gpu)
        return uid in self._seen_to_end or (resource is not None and uid in resource.status.ended_pods)

    def saw_end(self, uid: str) -> None:
        self._seen_to_end[uid] = None
        if len(self._seen_to_end) > _REMEMBERED_ENDS:
            del self._seen_to_end[next(iter(self._seen_to_end))]

    def _owner(self, gpu: str) -> SharedGPU:
        if (owner := self._gpu(gpu)) is None:
            raise ApiError(404, f"SharedGPU {gpu} is gone")
        return owner

    def _named(self, gpu: str) -> Object:
        return {"namespace": self._namespace, "name": gpu}


def _lease(body: Object) -> Lease:
    spec = body.get("spec", {})
    return Lease(
        uid=body["metadata"]["uid"],
        version=body["metadata"]["resourceVersion"],
        ledger=labels.annotation(body, labels.LEDGER) or None,
        holder=spec.get("holderIdentity"),
        transitions=spec.get("leaseTransitions", 0),
    )
