"""What the controllers need from a cluster or a machine: a `Runtime` for replicas, and a `GpuProvider`.

The controllers decide, and these only carry out and observe. A cluster has `kube/pods/pod_runtime.py` and
`kube/gpu_access/provider.py`. `hotseat up` has `local/process_runtime.py` and `local/gpus.py`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from hotseat_engine.contract import ModelSize, Problem, Report, Sizing
from hotseat_operator.api.model_deployment import ModelDeployment, Status
from hotseat_operator.api.shared_gpu import Booking, Injection, SharedGPU
from hotseat_operator.arbiter.platform import Lease, ReplicaRecord
from hotseat_operator.policy.cordon import Assessment
from hotseat_operator.policy.lifecycle.status import ReplicaFacts
from hotseat_operator.policy.placement.choice import Bounds, Placement
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.host_pool import Ceiling


@dataclass(frozen=True)
class Preparation:
    """What a runtime has found out about a model, at the start of a reconcile."""

    # Why none of its replicas can be started.
    obstacle: Problem | None = None
    # Why its clients cannot reach it.
    unexposed: Problem | None = None
    # Narrows GPUs down to those on whose nodes its replicas can run, or says why that leaves none.
    restrict: Callable[[list[GpuLoad]], list[GpuLoad] | Problem] = list
    # The adapters' claims that no replica can mount, each with the cause. Only those adapters fail.
    unusable_claims: Mapping[str, Problem] = field(default_factory=dict)
    # What its owner should know of the place where it runs. The model is degraded meanwhile.
    warning: Problem | None = None


@dataclass(frozen=True)
class SizingRequest:
    # The commit to size, if an earlier sizing has resolved the model's revision.
    commit: str | None
    # Finds the nodes on which the model might run, or why there are none. It looks at the whole pool.
    nodes: Callable[[], list[str] | Problem]
    # The name of the last job whose result has been taken, which is not to be returned again.
    last_job: str | None
    # Whether a new job may start. It may not during the pause after a failure.
    is_due: bool


@dataclass(frozen=True)
class SizingResult:
    job: str
    sizing: Sizing


class OverQuota(Problem, frozen=True):
    """A start that a quota refuses. If host memory may be the cause, the problem is a `Shortage` instead."""


@dataclass(frozen=True)
class Defect:
    """A reason why a replica must be replaced."""

    why: str
    # Its node is the cause, so a replacement helps only on another.
    of_node: bool = False
    # Its default pool for KV may be the cause, so its replacement is to have none.
    of_pool: bool = False


class Runtime(Protocol):
    """Runs engines. It tells `Triggers` of each replica that starts, changes or ends."""

    @property
    def release(self) -> str:
        """A hash of the settings that engines are started with. Replicas that have another are upgraded."""

    def settings_of(self, replica: ReplicaRecord) -> Mapping[str, Any]:
        """Returns what the release has added to a replica, as JSON that `with_settings` can take later."""

    def with_settings(self, release: str, settings: Mapping[str, Any]) -> "Runtime":
        """Returns this runtime as it would be under an earlier release."""

    def replicas(self, model: ModelDeployment) -> list[ReplicaRecord]:
        """Lists the model's replicas that are not leaving, oldest first. A start or a stop shows at once."""

    async def prepare(self, model: ModelDeployment) -> Preparation:
        """Sets up what the model needs beside its replicas, such as volumes and a Service."""

    async def size(self, model: ModelDeployment, request: SizingRequest) -> SizingResult | Problem | None:
        """Starts or polls a run of `hotseat-engine size`. Returns its result, or what holds it up."""

    async def pool_ceilings(
        self, model: ModelDeployment, placement: Placement, predecessors: Collection[str]
    ) -> list[Ceiling]:
        """Returns what limits a new replica's default pool for KV, besides its node's size."""

    async def lacking_on(self, node: str, model: ModelDeployment, requested: int) -> int | None:
        """Returns the host memory that a node lacks for this request of the model's, or None if unknown.

        Unlike placement, it counts other workloads too.
        """

    async def start(
        self, model: ModelDeployment, size: ModelSize, placement: Placement, *, displaces: bool
    ) -> Problem | None:
        """Starts a replica, or says why it cannot. See `Bounds.displaces`."""

    async def enlarge(self, model: ModelDeployment, replica: ReplicaRecord, bounds: Bounds) -> None:
        """Gives a running replica larger bounds, without restarting it."""

    async def stop(self, model: ModelDeployment, replica: ReplicaRecord, why: str) -> None:
        """Has a replica finish its requests and end."""

    async def kill(self, name: str, why: str) -> None:
        """Ends a replica at once."""

    def defect(self, replica: ReplicaRecord, report: Report | None) -> Defect | None:
        """Says why a replica must be replaced, where only the runtime can know."""

    def may_upgrade(self, model: ModelDeployment, replica: ReplicaRecord) -> bool:
        """Whether the successor of this replica of an earlier release may be sized and started now."""

    async def guard(self, model: ModelDeployment, replicas: list[ReplicaFacts]) -> Problem | None:
        """Protects the replicas from disruption and from strangers, or says why it cannot."""

    async def publish(self, model: ModelDeployment, status: Status, *, exposed: bool) -> None:
        """Stores the model's status, where the gateway and the next reconcile will find it."""

    async def announce(self, model: ModelDeployment, reason: str, message: str, *, routine: bool) -> None:
        """Tells the model's owner of a decision."""


@dataclass(frozen=True)
class Availability:
    """Whether a GPU can be used, apart from its health and its cordon."""

    # It is ours to use. Replicas leave one that is not, at once.
    pooled: bool = True
    # Its node is one of the pool's, so it can be reserved again if it is not pooled now.
    node_in_pool: bool = True
    # Its node is being drained. Nothing else can be given the GPU, so its replicas have time to move.
    draining: bool = False
    # The API server does not hear from its node.
    cut_off: bool = False
    # How an engine is given the GPU, and whether every way has been found to fail.
    injection: Injection | None = None
    injection_fails: bool = False


@dataclass(frozen=True)
class AgentContact:
    """Whether a GPU's health is still being reported."""

    # It is set if the agent has been silent for too long.
    silence: str | None = None
    # The seconds until the agent counts as silent.
    patience: float = math.inf


@dataclass(frozen=True)
class GpuFindings:
    """What the GPU controller has to say in a SharedGPU's status."""

    assessment: Assessment
    suspicion: str | None
    lease: Lease
    bookings: list[Booking]
    departed: list[str]


class GpuProvider(Protocol):
    """Knows the GPUs and their nodes. Whoever runs it tells `Triggers` of each GPU that changes."""

    @property
    def gpus(self) -> Mapping[str, SharedGPU]:
        """The GPUs, by name."""

    def availability(self, gpu: SharedGPU) -> Availability: ...

    def host_memory(self, node: str) -> int | None:
        """Returns the bytes that a node has for all its replicas, if that is known."""

    def agent_contact(self, gpu: SharedGPU) -> AgentContact: ...

    def why_none_in_service(self) -> Problem | None:
        """Names the cause, or where to look for it, for a model that finds no GPU in service."""

    async def publish(self, gpu: SharedGPU, findings: GpuFindings) -> None:
        """Stores the findings in the GPU's status, and tells people what is new in them."""
