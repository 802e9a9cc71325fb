"""Gives a model's running replicas their adapters, over their control ports. It restarts none of them."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.policy.lifecycle.adapters import AdapterPlan, Host, plan_adapters, without_unusable
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.lifecycle.status import ReplicaFacts
from hotseat_operator.policy.placement.choice import with_room_for_adapters


@dataclass(frozen=True)
class AdapterSync:
    """One model's adapters, for one reconcile. It carries out what `policy/lifecycle/adapters.py` decides."""

    model: ModelDeployment
    runtime: Runtime
    fleet: Fleet
    pool: GpuPool
    # See `Preparation.unusable_claims`.
    unusable: Mapping[str, Problem]

    async def make_room(self, sizing: SizingStatus | None, placing: asyncio.Lock) -> dict[str, Problem]:
        """Makes room in the replicas that were placed without adapters. Returns why some can have none."""
        model, no_room = self.model, {}
        if not without_unusable(model, self.unusable).spec.adapters or not (size := sizing and sizing.size):
            return {}
        for replica in self.runtime.replicas(model):
            report = self.fleet.report(replica.name)
            if replica.bounds.adapted or replica.inputs != engine_inputs(model):
                continue
            if report is None or report.footprint is None or report.adapters is None:
                continue
            async with placing:
                pooled = self.pool.loads(without={replica.name}, closed_too=True)
                if not (loads := [load for load in pooled if load.name in replica.gpus]):
                    continue
                bounds = with_room_for_adapters(model, size, replica.bounds, report.footprint, loads)
                if isinstance(bounds, Problem):
                    no_room[replica.name] = bounds
                else:
                    await self.runtime.enlarge(model, replica, bounds)
        return no_room

    def send(self, facts: list[ReplicaFacts], no_room: Mapping[str, Problem]) -> AdapterPlan:
        """Tells each replica its adapters, and returns what the status is to say of them."""
        records = {record.display_name: record for record in self.runtime.replicas(self.model)}
        inputs = engine_inputs(self.model)

        def host(replica: ReplicaFacts, record: ReplicaRecord) -> Host:
            return Host(
                name=replica.name,
                report=replica.report,
                ready=replica.ready,
                ordered=self.fleet.adapters(record.name),
                outdated=record.inputs != inputs,
                claims=record.claims,
                has_room=record.bounds.adapted,
                no_room=no_room.get(record.name),
                max_model_len=record.bounds.max_model_len,
            )

        hosts = [host(replica, records[replica.name]) for replica in facts if replica.name in records]
        plan = plan_adapters(self.model, hosts, self.unusable)
        for name, order in plan.orders.items():
            self.fleet.set_adapters(records[name].name, order)
        return plan
