"""What `hotseat status` shows, alike for a cluster and for `hotseat up`."""

from hotseat_operator.api.conditions import find
from hotseat_operator.api.fields import Observed
from hotseat_operator.api.model_deployment import ModelDeployment, ReplicaStatus
from hotseat_operator.api.shared_gpu import Booking


class GpuOverview(Observed):
    name: str
    product: str
    capacity_bytes: int
    cordoned: bool
    holder: str | None = None
    transitions: int
    bookings: list[Booking]


class ModelOverview(Observed):
    name: str
    namespace: str
    ready: bool
    reason: str
    message: str
    max_model_len: int | None = None
    replicas: list[ReplicaStatus]

    @classmethod
    def of(cls, model: ModelDeployment) -> "ModelOverview":
        ready, degraded = (find(model.status.conditions, type) for type in ("Ready", "Degraded"))
        news = degraded if ready and ready.holds and degraded and degraded.holds else ready
        return cls(
            name=model.metadata.name,
            namespace=model.metadata.namespace,
            ready=bool(ready and ready.holds),
            reason=news.reason if news else "Unreconciled",
            message=news.message if news else "the operator has not seen it yet",
            max_model_len=model.status.max_model_len,
            replicas=model.status.replicas,
        )


class Overview(Observed):
    gpus: list[GpuOverview]
    models: list[ModelOverview]
