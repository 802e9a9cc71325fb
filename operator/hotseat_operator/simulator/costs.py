"""The simulated machines, and how long things take on them. Sizes are in bytes and times in seconds."""

from dataclasses import dataclass

GiB = 2**30


@dataclass(frozen=True)
class Costs:
    gpu_memory: int = 79 * GiB
    # What each host has for Hotseat's replicas. None means enough for all.
    host_memory: int | None = None
    gpus_per_host: int = 8
    copy_per_gib: float = 0.047
    # The time for both ledger writes of a swap, and for their messages.
    hand_over: float = 0.05
    # The time that a stopped worker takes to start, before it copies its weights. It reads no disk.
    restart: float = 7.0
    # A moved replica's Pod starts and reads its weights without the GPU. Its first load then holds a turn.
    pod_start: float = 45.0
    load: float = 15.0

    @property
    def copy_rate(self) -> float:
        return GiB / self.copy_per_gib
