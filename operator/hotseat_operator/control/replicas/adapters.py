"""Gives a model's running replicas their adapters, over their control ports. It restarts none of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus, Spec
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.policy.lifecycle.adapters import (
    AdapterPlan,
    Host,
    order_for,
    plan_adapters,
    without_unusable,
)
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.lifecycle.status import ReplicaFacts
from hotseat_operator.policy.placement.choice import room_on, with_adapters


@dataclass(frozen=True)
class AdapterSync:
    """One model's adapters, for one reconcile. It carries out what `policy/lifecycle/adapters.py` decides."""

    model: ModelDeployment
    runtime: Runtime
    fleet: Fleet
    pool: GpuPool
    # See `Preparation.unusable_claims`.
    unusable: Mapping[str, Problem]
    # The spec of the last working revision, while that is not the present one.
    fallback: Spec | None

    async def enlarge_replicas(self, sizing: SizingStatus | None) -> None:
        """Counts the adapters' memory in the bounds of the replicas that were placed without any."""
        model = self.model
        if not without_unusable(model, self.unusable).spec.adapters or not (size := sizing and sizing.size):
            return
        for replica in self.runtime.replicas(model):
            report = self.fleet.report(replica.name)
            if replica.bounds.adapted or self._is_outdated(replica) or not report or report.adapters is None:
                continue
            if (gpu := self.pool.gpus.get(replica.gpus[0])) and (room := self._room(replica)) is not None:
                bounds = with_adapters(model.spec, size, replica.bounds, gpu.status.device_kind, room)
                await self.runtime.enlarge(model, replica, bounds)

    def send(self, facts: list[ReplicaFacts]) -> AdapterPlan:
        """Tells each replica its adapters, and returns what the status is to say of them."""
        records = {record.display_name: record for record in self.runtime.replicas(self.model)}
        hosts = [self._host(replica, records[replica.name]) for replica in facts]
        plan = plan_adapters(self.model, hosts, self.unusable)
        for name, order in plan.orders.items():
            self.fleet.set_adapters(records[name].name, order)
        return plan

    def _host(self, replica: ReplicaFacts, record: ReplicaRecord) -> Host:
        spec = self.fallback if replica.fallback and self._is_outdated(record) else None
        return Host(
            name=replica.name,
            report=replica.report,
            ready=replica.ready,
            ordered=self.fleet.adapters(record.name),
            outdated=self._is_outdated(record),
            claims=record.claims,
            room=self._room(record) if self.model.spec.adapters else None,
            inherited={each.name: order_for(spec, each) for each in spec.adapters} if spec else {},
        )

    def _is_outdated(self, replica: ReplicaRecord) -> bool:
        return replica.inputs != engine_inputs(self.model)

    def _room(self, replica: ReplicaRecord) -> int | None:
        """A predecessor that the replica displaces takes none of it."""
        siblings = self.runtime.replicas(self.model) if replica.bounds.displaces else [replica]
        return room_on(replica.terms, self.pool.loads_of(replica.gpus, {each.name for each in siblings}))
