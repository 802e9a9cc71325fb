"""Says which of a model's replicas leave, and whether another starts.

An outdated replica serves on until a current one can take its place. If it is lost before that, it is made
again from the last working revision, as a Deployment's old ReplicaSet would do.
"""

from dataclasses import dataclass

from hotseat_operator.policy.lifecycle.status import ReplicaFacts, awaited_adapters

_OUTDATED = "it is outdated, or has moved"


@dataclass(frozen=True)
class Start:
    """A decision to start one replica."""

    # The replica of an earlier release that it succeeds, if it is an upgrade.
    upgrades: ReplicaFacts | None = None


def to_start(replicas: list[ReplicaFacts], wanted: int) -> Start | None:
    """Decides whether to start another replica now. Upgrades go one at a time, and the newest first."""
    current = sum(replica.current for replica in replicas)
    old = [replica for replica in replicas if replica.awaits_upgrade]
    if current >= wanted or current + len(old) > wanted:
        return None
    return Start(old[-1] if current + len(old) == wanted else None)


def to_restore(replicas: list[ReplicaFacts], wanted: int) -> bool:
    """Decides whether to start a replica of the last working revision, so that `wanted` will serve."""
    serving = (each.fallback or (each.has_worked and not each.closed_gpu) for each in replicas)
    return sum(serving) < wanted


def to_retire(replicas: list[ReplicaFacts], wanted: int, *, fits_elsewhere: bool) -> dict[str, str]:
    """Returns the name of each replica that leaves now, with the reason."""
    best_first = sorted(replicas, key=lambda replica: (not replica.ready, not replica.interrupted))
    current = [replica for replica in best_first if replica.current]
    earlier = [replica for replica in best_first if not replica.current]
    fallbacks = [replica for replica in earlier if replica.fallback and not replica.failed]
    outdated = [replica for replica in earlier if replica.failed or not replica.fallback]
    leaving = {replica.name: f"only {wanted} replicas are wanted" for replica in current[wanted:]}
    settled = sum(new.ready and not awaited_adapters(new, replicas) for new in current)
    missing = max(wanted - settled, 0)
    leaving |= {replica.name: _OUTDATED for replica in fallbacks[missing:]}
    restored = sum(replica.ready for replica in fallbacks[:missing])
    still_needed, coming = missing - restored, len(current) - settled + len(fallbacks[:missing]) - restored
    # Evicted replicas with nowhere to go stay. The Service then answers 503, and serves when the GPU is back.
    stranded = not fits_elsewhere and all(replica.evicted for replica in replicas)
    for position, old in enumerate(outdated):
        if stranded and position < wanted:
            continue
        has_successor = fits_elsewhere or position < coming
        if old.closed_gpu and not (old.ready and has_successor):
            leaving[old.name] = f"GPU {old.closed_gpu} is out of service"
        elif position >= still_needed or not (old.ready or old.interrupted):
            leaving[old.name] = _OUTDATED
    # A replica that never gives way may leave its successor no room. Then the old go first, one at a time.
    if not leaving and sum(replica.ready for replica in replicas) >= wanted:
        for old in earlier:
            successors = [new for new in current if set(new.gpus) & set(old.gpus) and not new.ready]
            if any(old.crowds or new.crowds for new in successors):
                return {old.name: "its successor needs its room"}
    return leaving
