"""One GPU's ledger, and every change that the hand-over protocol allows to it, as pure functions.

The invariant: no engine holds more than its booking, and no grant rises unless all bookings fit.
"""

import msgspec
from msgspec.structs import replace

from hotseat_engine.contract import Holding

FORMAT = 1


class NewerFormat(Exception):
    """A later release wrote the ledger, so this one must not overwrite it."""


class Entry(msgspec.Struct, frozen=True):
    """One replica's line in a ledger."""

    # The UID of its Pod, by which its end is attested.
    uid: str
    # The most bytes that it may be holding.
    booking: int
    grant: int = 0
    # The grant's epoch, and the run of the front that it is for. That is None until one has attached.
    epoch: int = 0
    incarnation: str | None = None


class Ledger(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # The Lease's UID, and its version when this ledger began. Engines attach to this name.
    origin: str
    term: int
    epoch: int = 0
    capacity: int
    replicas: dict[str, Entry] = {}

    @property
    def booked(self) -> int:
        return sum(entry.booking for entry in self.replicas.values())


class _Versioned(msgspec.Struct):
    format: int


def encode(ledger: Ledger) -> str:
    return msgspec.json.encode(ledger, order="deterministic").decode()


def decode(text: str | None, lease_uid: str) -> Ledger | None:
    """Returns None if there is no ledger to trust: it is absent, mangled, or a copy of another Lease's."""
    try:
        if (version := msgspec.json.decode(text or "", type=_Versioned).format) > FORMAT:
            raise NewerFormat(f"the ledger has format {version}, and this operator reads up to {FORMAT}")
        ledger = msgspec.json.decode(text or "", type=Ledger)
    except msgspec.DecodeError:
        return None
    return ledger if ledger.origin.startswith(f"{lease_uid}@") else None


def new_ledger(lease_uid: str, version: str, capacity: int, alive: dict[str, str]) -> Ledger:
    """Begins a ledger. Each replica that may be alive is booked for the whole GPU until it reports."""
    replicas = {name: Entry(uid, booking=capacity) for name, uid in alive.items()}
    return Ledger(origin=f"{lease_uid}@{version}", term=0, capacity=capacity, replicas=replicas)


def take_over(ledger: Ledger, term: int) -> Ledger:
    """Takes over a ledger whose grants may or may not have been sent: each is issued again."""
    epoch = ledger.epoch + 1
    replicas = {name: replace(entry, epoch=epoch) for name, entry in ledger.replicas.items()}
    return replace(ledger, term=term, epoch=epoch, replicas=replicas)


def apply_report(ledger: Ledger, name: str, uid: str, incarnation: str, holding: Holding) -> Ledger:
    """Takes in a replica's report, which may be of any age."""
    if holding.ledger != ledger.origin:
        return ledger
    entry = ledger.replicas.get(name)
    if entry is None or entry.incarnation is None:
        # This ledger has granted it nothing, and it has ignored older ledgers since it attached.
        return _with(ledger, name, Entry(uid, holding.claim, holding.grant, holding.epoch, incarnation))
    if incarnation != entry.incarnation:
        # The booking stays: the report may be a late one, from an incarnation that has ended.
        return _granted(
            ledger, name, replace(entry, incarnation=incarnation), min(entry.grant, holding.grant)
        )
    if holding.epoch == entry.epoch and holding.claim < entry.booking:
        return _with(ledger, name, replace(entry, booking=max(holding.claim, entry.grant)))
    return ledger


def remove_replica(ledger: Ledger, name: str) -> Ledger:
    """Frees the booking of a replica whose processes are all known to have ended."""
    return replace(
        ledger, replicas={other: entry for other, entry in ledger.replicas.items() if other != name}
    )


def apply_targets(ledger: Ledger, targets: dict[str, int]) -> Ledger:
    """Grants every shrink, and each growth for which there is room beside all bookings."""
    booked = ledger.booked
    for name, target in targets.items():
        entry = ledger.replicas[name]
        if target != entry.grant:
            rise = max(target - entry.booking, 0)
            if target < entry.grant or booked + rise <= ledger.capacity:
                ledger, booked = _granted(ledger, name, entry, target), booked + rise
    return ledger


def _granted(ledger: Ledger, name: str, entry: Entry, grant: int) -> Ledger:
    epoch = ledger.epoch + 1
    entry = replace(entry, grant=grant, booking=max(entry.booking, grant), epoch=epoch)
    return _with(replace(ledger, epoch=epoch), name, entry)


def _with(ledger: Ledger, name: str, entry: Entry) -> Ledger:
    return replace(ledger, replicas=ledger.replicas | {name: entry})
