"""What `spec.autoscaling` adds to a model's reconcile: its number of replicas, and its status at zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import STUCK, ModelDeployment
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.replicas.starter import Starter
from hotseat_operator.control.runtime import Preparation
from hotseat_operator.control.scaling.autoscaler import Autoscaler
from hotseat_operator.control.scaling.idle_sizings import IdleSizings
from hotseat_operator.policy.lifecycle.autoscaling import least_replicas
from hotseat_operator.policy.lifecycle.inputs import without_stale_sizing
from hotseat_operator.policy.lifecycle.progress import is_observed
from hotseat_operator.policy.lifecycle.status import Idle, ReplicaFacts
from hotseat_operator.policy.placement.choice import eligible
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.spare import emptied, spare_gpus

_Restrict = Callable[[list[GpuLoad]], list[GpuLoad] | Problem]


@dataclass(frozen=True)
class Scaler:
    autoscaler: Autoscaler
    sizings: IdleSizings
    pool: GpuPool

    async def scale(
        self, model: ModelDeployment, prepared: Preparation, replicas: Callable[[], Sequence[ReplicaFacts]]
    ) -> tuple[ModelDeployment, Preparation]:
        """Returns the model with its count, and a preparation that sends added replicas to spare GPUs."""

        def spare(loads: list[GpuLoad]) -> list[GpuLoad]:
            size, usable = _size(model), eligible(model, loads)
            usable = usable if isinstance(usable, Problem) else prepared.restrict(usable)
            return [] if size is None or isinstance(usable, Problem) else spare_gpus(model, size, usable)

        terms = model.spec.autoscaling
        facts = replicas() if terms else []
        count = await self.autoscaler.decide(
            model, facts, lambda: len(spare(self.pool.loads())) // model.spec.gpu.count
        )
        scaled = with_count(model, count)
        if terms and count and least_replicas(terms) <= len(facts) < count:
            return scaled, replace(prepared, restrict=lambda loads: spare(loads) or prepared.restrict(loads))
        return scaled, prepared

    async def at_zero(self, starter: Starter, fallback: Starter | None) -> tuple[Idle | None, Problem | None]:
        """Returns what a request would get, if anything, and why it would not get the present revision."""
        present = await self._predict(starter)
        if isinstance(present, Idle):
            return present, None
        earlier = await self._predict(fallback) if fallback else None
        return earlier if isinstance(earlier, Idle) else None, present

    async def _predict(self, starter: Starter) -> Idle | Problem:
        """An earlier release's size will do, so an upgrade starts no Pod for a model at zero.

        It will not do once that upgrade is stuck, since the status would then hide the failure.
        """
        model = starter.model
        is_stuck = model.status.rollout == STUCK and is_observed(model, starter.runtime.release)
        known = None if is_stuck else starter.sizer.size
        size = starter.obstacle or known or await starter.sizer.find(self.sizings.size)
        if isinstance(size, Problem):
            return size
        placement = replace(starter.placer, restrict=_on_empty_gpus(starter.placer.restrict)).place(size, ())
        if isinstance(placement, Problem):
            return placement
        images = placement.image_memory > 0 and not placement.text_only
        return Idle(size.task, placement.footprint.max_model_len, images)


def with_count(model: ModelDeployment, count: int | None) -> ModelDeployment:
    if count == model.status.desired_replicas:
        return model
    return model.model_copy(update={"status": model.status.model_copy(update={"desired_replicas": count})})


def _on_empty_gpus(restrict: _Restrict) -> _Restrict:
    return lambda loads: usable if isinstance(usable := restrict(loads), Problem) else emptied(usable)


def _size(model: ModelDeployment) -> ModelSize | None:
    """While a change has no size, it is the last working revision that grows."""
    working = model.status.working_revision
    sizings = (without_stale_sizing(model).status.sizing, working.sizing if working else None)
    return next(filter(None, (sizing.size for sizing in sizings if sizing)), None)
