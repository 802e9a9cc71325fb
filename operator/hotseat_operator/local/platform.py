"""The arbiter's platform on one machine. Engines do not outlive `hotseat up`, so its Leases are in memory."""

import uuid
from dataclasses import replace

from hotseat_operator.arbiter.platform import Lease


class MemoryPlatform:
    """Owns each GPU's Lease, and the set of replicas that have ended."""

    def __init__(self) -> None:
        # The UIDs of replicas that have left, and of which no process is left.
        self.gone: set[str] = set()
        self._leases: dict[str, Lease] = {}

    async def read(self, gpu: str) -> Lease:
        return self._leases.setdefault(gpu, Lease(str(uuid.uuid4()), "0"))

    async def write(self, gpu: str, lease: Lease) -> Lease:
        # Each GPU's arbiter is the only writer of its Lease, so there is nothing to compare.
        self._leases[gpu] = replace(lease, version=str(int(lease.version) + 1))
        return self._leases[gpu]

    async def alive(self, gpu: str) -> dict[str, str]:
        """There is none to name: this is asked only as a ledger begins, before any grant."""
        return {}

    def ended(self, gpu: str, uid: str) -> bool:
        return uid in self.gone
