"""Says when a planned turn may be written to a ledger, on a GPU that has a replica with several GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.arbiter.replica_state import ReplicaState


@dataclass(frozen=True)
class LedgerView:
    """One GPU's ledger with all reports taken in, beside the states of its replicas."""

    ledger: Ledger
    states: Mapping[str, ReplicaState]

    def has_turn(self, name: str) -> bool:
        entry, serving = self.ledger.replicas.get(name), self._serving_grant(name)
        return entry is not None and serving is not None and entry.grant >= serving

    def is_ready_for(self, name: str) -> bool:
        """Whether its planned turn fits, and all that may not compute beside it have confirmed a stop."""
        entry, serving = self.ledger.replicas.get(name), self._serving_grant(name)
        if entry is None or serving is None or (target := self.states[name].target or 0) < serving:
            return False
        computes_alone = len(self.states[name].record.gpus) > 1
        for other, state in self.states.items():
            if other != name and (computes_alone or len(state.record.gpus) > 1):
                theirs, least = self.ledger.replicas.get(other), self._serving_grant(other)
                if theirs and least is not None and theirs.booking >= least:
                    return False
        return self.ledger.booked + max(target - entry.booking, 0) <= self.ledger.capacity

    def starts_turn(self, name: str, target: int) -> bool:
        serving = self._serving_grant(name)
        return serving is not None and self.ledger.replicas[name].grant < serving <= target

    def _serving_grant(self, name: str) -> int | None:
        report = self.states[name].report if name in self.states else None
        return report.footprint.serving if report and report.footprint else None


def writable(gpu: str, targets: dict[str, int], views: Mapping[str, LedgerView]) -> dict[str, int]:
    """Returns the targets that this GPU's arbiter may write now.

    A turn is left out until all its GPUs are ready for it, and those with earlier names have written it.
    """

    def may_start(name: str) -> bool:
        return all(
            other in views
            and (views[other].has_turn(name) or (other >= gpu and views[other].is_ready_for(name)))
            for other in views[gpu].states[name].record.gpus
        )

    return {
        name: target
        for name, target in targets.items()
        if not views[gpu].starts_turn(name, target) or may_start(name)
    }
