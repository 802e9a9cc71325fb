"""When a planned turn may be written to a ledger, on a GPU that has a replica with several GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.arbiter.replica_state import ReplicaState


@dataclass(frozen=True)
class LedgerView:
    """One GPU's ledger, with all that has been heard taken in, and its seats."""

    ledger: Ledger
    states: Mapping[str, ReplicaState]

    def has_turn(self, name: str) -> bool:
        entry, minimum = self.ledger.replicas.get(name), self._minimum(name)
        return entry is not None and minimum is not None and entry.grant >= minimum

    def is_ready_for(self, name: str) -> bool:
        """Its planned turn fits, and whoever may not compute beside it has confirmed that it has stopped."""
        entry, minimum = self.ledger.replicas.get(name), self._minimum(name)
        if entry is None or minimum is None or (target := self.states[name].target or 0) < minimum:
            return False
        for other, seat in self.states.items():
            if other != name and (seat.member.others or self.states[name].member.others):
                theirs, least = self.ledger.replicas.get(other), self._minimum(other)
                if theirs and least is not None and theirs.booking >= least:
                    return False
        return self.ledger.booked + max(target - entry.booking, 0) <= self.ledger.capacity

    def starts(self, name: str, target: int) -> bool:
        minimum = self._minimum(name)
        return minimum is not None and self.ledger.replicas[name].grant < minimum <= target

    def _minimum(self, name: str) -> int | None:
        report = self.states[name].report if name in self.states else None
        return report.footprint.minimum if report and report.footprint else None


def writable(gpu: str, targets: dict[str, int], books: Mapping[str, LedgerView]) -> dict[str, int]:
    """Leaves out each turn until all its GPUs are ready for it, and those before this one have written it."""

    def may_start(name: str) -> bool:
        return all(
            each in books and (books[each].has_turn(name) or (each >= gpu and books[each].is_ready_for(name)))
            for each in books[gpu].states[name].member.gpus
        )

    return {
        name: target
        for name, target in targets.items()
        if not books[gpu].starts(name, target) or may_start(name)
    }
