"""Which of a model's replicas leave. An outdated one serves on until a current one can take its place."""

from dataclasses import dataclass

from hotseat_engine.contract import State
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.policy.cordon import eviction, keeps_replicas
from hotseat_operator.policy.lifecycle.status import ReplicaFacts


@dataclass(frozen=True)
class Standing:
    name: str
    gpu: str
    # It runs the present spec, on a GPU in service.
    current: bool
    ready: bool
    # It never gives way, and so it and its predecessor or successor cannot both have room.
    crowds: bool = False
    gpu_in_service: bool = True
    # Its GPU is faulty, so it has no worker, and refuses requests with the reason.
    evicted: bool = False
    # It is not ready now, but has been, and has not failed: its link is down, or its front is restarting.
    interrupted: bool = False
    # All its GPUs. `gpu` is the one that decides its fate.
    gpus: frozenset[str] = frozenset()

    @classmethod
    def of(cls, facts: ReplicaFacts, gpu: SharedGPU | None, *, crowds: bool) -> "Standing":
        in_service, evicted = bool(gpu and keeps_replicas(gpu)), bool(gpu and eviction(gpu))
        return cls(
            facts.name,
            gpu.metadata.name if gpu else facts.gpu,
            facts.current,
            facts.ready,
            crowds,
            in_service,
            evicted,
            facts.has_served and not facts.ready and facts.state != State.FAILED,
            frozenset({facts.gpu, *facts.others}),
        )


def to_retire(replicas: list[Standing], wanted: int, *, fits_elsewhere: bool) -> dict[str, str]:
    """Each that leaves now, with why."""
    best_first = sorted(replicas, key=lambda each: (not each.ready, not each.interrupted))
    current = [each for each in best_first if each.current]
    outdated = [each for each in best_first if not each.current]
    leaving = {each.name: f"only {wanted} replicas are wanted" for each in current[wanted:]}
    stand_ins = wanted - sum(each.ready for each in current)
    # With nowhere to go they stay, so that the model's Service answers 503, and serve when their GPU is back.
    stranded = not fits_elsewhere and all(each.evicted for each in replicas)
    for position, each in enumerate(outdated):
        if stranded and position < wanted:
            continue
        has_successor = fits_elsewhere or position < sum(not new.ready for new in current)
        if not each.gpu_in_service and not (each.ready and has_successor):
            leaving[each.name] = f"GPU {each.gpu} is out of service"
        elif position >= stand_ins or not (each.ready or each.interrupted):
            leaving[each.name] = "it is outdated, or has moved"
    # One that never gives way may leave its neighbour no room, so the old goes first: one at a time.
    if not leaving and sum(each.ready for each in replicas) >= wanted:
        for old in outdated:
            successors = [
                new for new in current if (new.gpu == old.gpu or new.gpus & old.gpus) and not new.ready
            ]
            if any(old.crowds or new.crowds for new in successors):
                return {old.name: "its successor needs its room"}
    return leaving
