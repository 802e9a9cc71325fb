"""What `hotseat status` shows. A cluster and `hotseat up` give it in the same shape."""

from collections.abc import Container
from typing import Annotated

from pydantic import Field

from hotseat_operator.api.conditions import find, headline, holds
from hotseat_operator.api.fields import Observed
from hotseat_operator.api.model_deployment import AdapterStatus, ModelDeployment, ReplicaStatus
from hotseat_operator.api.shared_gpu import POOLED, Booking, SharedGPU

# Every gateway serves the first path, and only `hotseat up` serves the second.
STATUS_PATH = "/status"
GPUS_PATH = "/gpus"
# This name stands for the replicas that a key may not see. No real replica can have it.
OTHERS = "(others)"


def replica_name(namespace: str, replica: ReplicaStatus) -> str:
    """The replica's name in a ledger. Under `hotseat up`, `pod` already holds that name."""
    return replica.pod if "/" in replica.pod else f"{namespace}/{replica.pod}"


class GpuOverview(Observed):
    name: str
    uuid: str
    product: str
    capacity_bytes: int
    health: str
    cordoned: bool
    # If it is False, `message` says why.
    pooled: bool = True
    message: str | None = None
    remedy: str | None = None
    holder: str | None = None
    transitions: int
    bookings: list[Booking]

    @classmethod
    def of(cls, gpu: SharedGPU) -> "GpuOverview":
        status = gpu.status
        messages = {condition.type: condition.message for condition in status.conditions}
        healthy, cordoned = messages.get("Healthy", ""), messages.get("Cordoned", "")
        causes = [healthy, "" if cordoned in healthy else cordoned, messages.get(POOLED, "")]
        return cls(
            name=gpu.metadata.name,
            uuid=status.uuid,
            product=status.product,
            capacity_bytes=status.capacity_bytes,
            health=gpu.verdict,
            cordoned=holds(status.conditions, "Cordoned"),
            pooled=POOLED not in messages or holds(status.conditions, POOLED),
            message="; ".join(filter(None, causes)) or None,
            remedy=status.remedy,
            holder=status.holder,
            transitions=status.transitions,
            bookings=status.bookings,
        )

    def within(self, namespaces: Container[str]) -> "GpuOverview":
        """Hides other namespaces' replicas, and drops the message and remedy, which may name them."""

        def seen(replica: str) -> str:
            return replica if replica.partition("/")[0] in namespaces else OTHERS

        bookings = [each for each in self.bookings if seen(each.replica) != OTHERS]
        if rest := sum(each.bytes for each in self.bookings if seen(each.replica) == OTHERS):
            bookings.append(Booking(replica=OTHERS, bytes=rest))
        holder = self.holder and seen(self.holder)
        return self.model_copy(
            update={"bookings": bookings, "holder": holder, "message": None, "remedy": None}
        )


class ReplicaOverview(ReplicaStatus):
    # It is leaving, and only finishes the requests that it has.
    draining: bool = False


class ModelOverview(Observed):
    name: str
    namespace: str
    ready: bool
    reason: str
    message: str
    # See `Status.rollout`.
    rollout: str | None = None
    # What its owner should know, though nothing is wrong.
    note: str | None = None
    task: str | None = None
    images: bool = False
    max_model_len: int | None = None
    quantization: str | None = None
    replicas: list[ReplicaOverview]
    adapters: list[AdapterStatus] = []

    @classmethod
    def of(cls, model: ModelDeployment) -> "ModelOverview":
        status = model.status
        news, scheduled = headline(status.conditions), find(status.conditions, "Scheduled")
        replicas = [ReplicaOverview(**dict(replica)) for replica in status.replicas]
        replicas += [ReplicaOverview(**dict(replica), draining=True) for replica in status.draining]
        return cls(
            name=model.metadata.name,
            namespace=model.metadata.namespace,
            ready=holds(status.conditions, "Ready"),
            reason=news.reason if news else "Unreconciled",
            message=news.message if news else "the operator has not seen it yet",
            rollout=status.rollout,
            note=(scheduled.message or None) if scheduled and scheduled.holds else None,
            task=status.task,
            images=bool(status.images),
            max_model_len=status.max_model_len,
            quantization=model.spec.quantization,
            replicas=replicas,
            adapters=status.adapters,
        )


class Overview(Observed):
    gpus: list[GpuOverview]
    models: list[ModelOverview]
    # Why all of this may be out of date, as when no operator leads.
    warning: Annotated[str | None, Field(exclude_if=lambda value: value is None)] = None

    def within(self, namespaces: Container[str]) -> "Overview":
        """The models of these namespaces, and the GPUs that they are on."""
        models = [model for model in self.models if model.namespace in namespaces]
        used = {gpu for model in models for replica in model.replicas for gpu in replica.gpus}
        gpus = [gpu.within(namespaces) for gpu in self.gpus if gpu.name in used]
        return Overview(gpus=gpus, models=models, warning=self.warning)
