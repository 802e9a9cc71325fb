"""Where a model's next replica goes: the policy's choice, among the GPUs on which it can run."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.control.reclaimer import Reclaimer
from hotseat_operator.policy.cordon import only_place
from hotseat_operator.policy.lifecycle.status import RESERVING
from hotseat_operator.policy.placement.choice import Placement, eligible
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.host_pool import Shortage

# A node that could not take a model's replica is passed over for this long.
_EXCLUDED_SECONDS = 600.0
_NO_MEMORY_FOR_IMAGES = (
    "there is no host memory for its vision tower and its images. For images, give it more on its node, in "
    "its quota or in podTemplate, and replace the replica"
)


@dataclass
class Placer:
    """The placement of one revision of a model, for one reconcile."""

    model: ModelDeployment
    pool: GpuPool
    mover: Mover
    reclaimer: Reclaimer
    # See `Preparation.restrict`.
    restrict: Callable[[list[GpuLoad]], list[GpuLoad] | Problem]
    # Until when each node is passed over. The model controller keeps this between reconciles.
    excluded: dict[str, float]
    _sheds_tower: bool = field(default=False, init=False)

    def nodes(self) -> list[str] | Problem:
        """Returns the nodes on which the model might run, whatever its size."""
        usable = self._usable(self.pool.loads())
        return usable if isinstance(usable, Problem) else sorted({load.node for load in usable})

    def place(
        self,
        size: ModelSize,
        outdated: Collection[str],
        *,
        avoiding: str | None = None,
        near: Collection[str] = (),
        insist: bool = False,
        beside: bool = False,
    ) -> Placement | Problem:
        """Tries the GPUs `near`, then those on nodes that are not excluded, and then any.

        It never takes the node that it is `avoiding`. It counts on the room of the `outdated` replicas,
        unless the new one is to run `beside` them. With `insist`, a lack of host memory is no reason to look
        beyond the GPUs `near`.
        """
        model, pool = self.model, self.pool
        place = partial(
            self.mover.place, model, self.as_placed(size), moving=any(map(self.mover.moves, outdated))
        )
        excluded = {node for node, until in self.excluded.items() if until > time.monotonic()}
        usable = self._usable(pool.loads(without=() if beside else outdated))
        if isinstance(usable, Problem):
            problem = usable
        else:
            allowed = [load for load in usable if load.node not in {avoiding, *excluded}]
            attempts = [[load for load in allowed if load.name in near]] if near else []
            for loads in [*attempts, allowed, *([usable] if excluded and avoiding is None else [])]:
                if isinstance(choice := place(loads), Placement):
                    return replace(choice, text_only=_NO_MEMORY_FOR_IMAGES) if self._sheds_tower else choice
                if insist and loads is attempts[0] and isinstance(choice, Shortage):
                    return choice
                problem = choice

        if self.is_in_reach(problem):
            return problem
        # It fits nowhere. A GPU that is returning or closed explains that better than the open ones do.
        if any(model.spec.gpu.selector.matches(gpu.metadata.labels) for gpu in pool.returning()):
            return RESERVING
        pooled = self._usable(pool.loads(without=outdated, closed_too=True))
        there = pooled if isinstance(pooled, Problem) else place(pooled)
        for name in there.gpus if isinstance(there, Placement) else ():
            if not pool.takes_replicas(name):
                return only_place(
                    pool.gpus[name], model.metadata.name, draining=pool.availability(name).draining
                )
        # If no GPU would take it even when they are all open, waiting for one is of no use.
        return there if problem.transient and isinstance(there, Problem) and not there.transient else problem

    def is_in_reach(self, choice: Placement | Problem) -> bool:
        """Whether the replica has a place, or will have one once pools for KV have yielded."""
        if isinstance(choice, Shortage):
            return not self.reclaimer.of(self.model) and bool(self.reclaimer.mendable(self.model, choice))
        return isinstance(choice, Placement)

    def shed_tower(self, size: ModelSize | None) -> bool:
        """Places replicas without their vision tower from now on, since host memory is short.

        Returns False if that saves nothing more.
        """
        if self._sheds_tower or not (size and size.text_only):
            return False
        self._sheds_tower = True
        return True

    def as_placed(self, size: ModelSize) -> ModelSize:
        return (self._sheds_tower and size.text_only) or size

    def exclude(self, node: str) -> None:
        self.excluded[node] = time.monotonic() + _EXCLUDED_SECONDS

    def _usable(self, loads: list[GpuLoad]) -> list[GpuLoad] | Problem:
        usable = eligible(self.model, loads)
        if not isinstance(usable, Problem):
            return self.restrict(usable)
        cause = None if loads else self.pool.provider.why_none_in_service()
        if cause is None:
            return usable
        return Problem(cause.reason, f"the pool has no GPU in service. {cause.message}", transient=True)
