"""One GPU as placement sees it: the replicas that live there, and how much of it they ask for."""

from dataclasses import dataclass, field

from hotseat_engine.contract import DeviceKind
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.policy.usage import Usage

# Even a replica that has been idle is taken to be busy for this share of the time.
_LEAST_BUSY = 0.01
# GPUs are short in peaks, which are taken to bring this many times the average of requests.
_PEAK = 3


@dataclass(frozen=True)
class Resident:
    """A replica as placement sees it."""

    model: str
    # The bytes that it needs in a turn with its longest request.
    floor: int
    always_awake: bool
    # The replica's own name, and what it holds while it sleeps.
    name: str = ""
    overhead: int = 0
    usage: Usage = field(default_factory=Usage)
    # It has other GPUs too, and computes alone.
    multi_gpu: bool = False
    # What a turn usually takes, if that is less than `floor`.
    usual: int = 0


@dataclass(frozen=True)
class GpuLoad:
    """A GPU with the replicas that are placed on it."""

    name: str
    kind: DeviceKind
    capacity: int
    labels: dict[str, str]
    residents: tuple[Resident, ...] = ()
    node: str = ""
    # The host memory that its node has left for another replica, or None if that is not known.
    free_host_memory: int | None = None
    # What each replica on that node needs of it without a default pool, and what those that are being
    # replaced will give back.
    host_needs: tuple[int, ...] = ()
    returning_host_memory: int = 0

    @classmethod
    def of(cls, gpu: SharedGPU, residents: list[Resident], free_host_memory: int | None) -> "GpuLoad":
        name, status = gpu.metadata.name, gpu.status
        facts = (status.device_kind, status.capacity_bytes, gpu.metadata.labels)
        return cls(name, *facts, tuple(residents), status.node, free_host_memory)

    def turn_of(self, resident: Resident) -> int:
        """Returns the bytes that a resident's turn usually keeps from the others."""
        return self.capacity if resident.multi_gpu else resident.usual or resident.floor

    def burden(self, resident: Resident) -> float:
        """Returns the bytes that a resident can be expected to ask for in a peak."""
        busy = 1.0 if resident.always_awake else 1 - (1 - max(resident.usage.busy, _LEAST_BUSY)) ** _PEAK
        return resident.overhead + busy * (self.turn_of(resident) - resident.overhead)

    def crowding(self, more: float = 0.0) -> float:
        """Returns the share of the GPU that its residents ask for, with this many bytes more."""
        return (sum(map(self.burden, self.residents)) + more) / max(self.capacity, 1)
