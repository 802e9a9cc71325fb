"""SharedGPU: one device of the pool. The agent writes what it sees, and the operator what follows."""

import re
from typing import Literal

from hotseat_engine.contract import DeviceKind
from hotseat_operator.api.conditions import Conditions, find
from hotseat_operator.api.fields import GROUP, Observed
from hotseat_operator.api.gpu_health import Fault, Health, Verdict

NODE_LABEL = f"{GROUP}/node"
PRODUCT_LABEL = f"{GROUP}/product"
# These are in the order of preference. Each is also a value of the chart's `gpu.injection`.
InjectionMethod = Literal["runtimeClass", "runtimeClassCdi", "cdi"]
# This condition says whether engines may use the GPU, leaving its health aside.
POOLED = "Pooled"


class Injection(Observed):
    method: InjectionMethod
    """As the chart's value gpu.injection names it."""
    runtime_class_name: str = ""


class Spec(Observed):
    unschedulable: bool = False
    """The administrator's cordon: its models move off, and no more are placed on it."""


class Booking(Observed):
    replica: str
    bytes: int


class Status(Observed):
    observed_generation: int | None = None
    node: str = ""
    index: int = 0
    uuid: str = ""
    bus_id: str | None = None
    product: str = ""
    device_kind: DeviceKind = "cuda"
    memory: str = ""
    """Its total memory."""
    capacity_bytes: int = 0
    """What is dealt out: the total, less what the driver reserves, less a margin."""
    conditions: Conditions = []
    remedy: str | None = None
    """What a person should do about a fault."""
    health: Health | None = None
    """The agent's record, from which the conditions follow. A CPU device has none."""
    suspicion: str | None = None
    """Changes when an engine meets a sign of a sick GPU. The agent then probes at once."""
    reservation: str | None = None
    """The Pod that keeps other workloads off it. A GPU without one is not in the pool."""
    injection: Injection | None = None
    """How an engine's Pod is given it, as a probe Pod has found under the chart's gpu.injection: auto."""
    holder: str | None = None
    """The replica that last got the turn, for as long as it exists."""
    transitions: int = 0
    bookings: list[Booking] = []
    """Who holds how much. It follows the Lease, about a second behind."""
    departed_pods: list[str] = []
    """The UIDs of Pods that have a booking, and were deleted without being seen to end."""
    ended_pods: list[str] = []
    """Those of departedPods that the agent attests to have no process left."""


class Metadata(Observed):
    name: str
    uid: str = ""
    generation: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class SharedGPU(Observed):
    """A device on which models take turns."""

    api_version: Literal["hotseat.dev/v1alpha1"]
    kind: Literal["SharedGPU"]
    metadata: Metadata
    spec: Spec = Spec()
    status: Status = Status()

    @property
    def fault(self) -> Fault | None:
        return self.status.health.fault if self.status.health else None

    @property
    def verdict(self) -> Verdict | Literal["unknown"]:
        healthy = find(self.status.conditions, "Healthy")
        if healthy is None or healthy.status == "Unknown":
            return "unknown"
        if not healthy.holds:
            return "faulty"
        return "degraded" if healthy.reason == "Degraded" else "healthy"


def gpu_name(node: str, uuid: str) -> str:
    return f"{node[:244].rstrip('.')}-{uuid.removeprefix('GPU-')[:8].lower()}"


def label_value(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:63].strip("._-")


def gpu_labels(node: str, product: str) -> dict[str, str]:
    return {NODE_LABEL: label_value(node), PRODUCT_LABEL: label_value(product)}
