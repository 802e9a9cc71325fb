"""What a cluster or a machine gives the arbiters: a record of each replica, and a Lease for each GPU."""

from dataclasses import dataclass, field
from typing import Protocol

from hotseat_engine.contract import Problem
from hotseat_operator.policy.placement.choice import Bounds
from hotseat_operator.policy.terms import Terms


@dataclass(frozen=True)
class ReplicaRecord:
    """All that a runtime knows of one replica. The fleet and the controllers both work from this record."""

    # The name under which ledgers book it. No later replica has the same one.
    name: str
    uid: str
    # Its GPUs, in the order of its ranks.
    gpus: tuple[str, ...]
    terms: Terms
    # The base URL of its control port, once it has one.
    control: str | None
    # Its model's key. A new replica is expected to be as busy as the others of its model.
    model: str = ""
    # The bearer token for its control port.
    token: str = field(default="", repr=False)
    bounds: Bounds = field(default_factory=Bounds)
    # The name under which its model's status lists it.
    display_name: str = ""
    # What it was started from: hashes of its model's spec and of the release, and its `--device` flags.
    inputs: str = ""
    release: str = ""
    devices: tuple[str, ...] = ()
    # The claims that it mounts for adapters.
    claims: frozenset[str] = frozenset()
    # The base URL of its API, once it has one, and whether the runtime's probes find it up.
    url: str | None = None
    up: bool = False
    # Why its Pod or process is not running.
    trouble: Problem | None = None
    # It has been told to stop. It still gets turns, to finish the requests that it has.
    leaving: bool = False


@dataclass(frozen=True)
class Lease:
    """A stored ledger, with the last replica that got a turn and the count of turns."""

    uid: str
    version: str
    ledger: str | None = None
    holder: str | None = None
    transitions: int = 0


class Platform(Protocol):
    """Stores the ledgers, and knows which replicas are alive."""

    async def read(self, gpu: str) -> Lease:
        """Returns the GPU's Lease as it is now. A missing Lease is created, without a ledger."""

    async def write(self, gpu: str, lease: Lease) -> Lease:
        """Compares `uid` and `version`, and swaps. After any error, the write may or may not have landed."""

    async def alive(self, gpu: str) -> dict[str, str]:
        """Returns the UID of each replica that may be alive on the GPU, by name. It may not use a cache."""

    def ended(self, gpu: str, uid: str) -> bool:
        """Whether it is certain that no process of this replica is left."""
