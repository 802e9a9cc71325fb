"""Gathers what is known of a model's replicas, as the input of the lifecycle's decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from hotseat_engine.contract import Problem
from hotseat_operator.api.engine_flags import adapter_claims
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.control.reclaimer import Reclaimer
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.health.devices import engine_device
from hotseat_operator.policy.cordon import eviction, keeps_replicas, sickest
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.lifecycle.status import MAKING_ROOM, ReplicaFacts
from hotseat_operator.policy.placement.host_pool import Shortage


@dataclass(frozen=True)
class Revision:
    """A model with one revision's spec, and the runtime under that revision's release."""

    model: ModelDeployment
    runtime: Runtime

    @cached_property
    def inputs(self) -> str:
        return engine_inputs(self.model)

    @cached_property
    def claims(self) -> frozenset[str]:
        return frozenset(adapter_claims(self.model.spec))


class Replicas:
    """One model's replicas, for one reconcile. Each call reads the runtime, the fleet and the pool again."""

    def __init__(
        self,
        model: ModelDeployment,
        runtime: Runtime,
        fleet: Fleet,
        pool: GpuPool,
        mover: Mover,
        reclaimer: Reclaimer,
        fallback: Revision | None,
    ) -> None:
        self._model = model
        self._runtime = runtime
        self._fleet = fleet
        self._pool = pool
        self._mover = mover
        self._reclaimer = reclaimer
        self._present = Revision(model, runtime)
        self.fallback = fallback
        self._served = {replica.pod for replica in model.status.replicas if replica.has_served}

    def records(self) -> dict[str, ReplicaRecord]:
        """Returns the records by the names that their facts have."""
        return {record.display_name: record for record in self._runtime.replicas(self._model)}

    def facts(self) -> list[ReplicaFacts]:
        return list(map(self.facts_of, self._runtime.replicas(self._model)))

    def outdated(self) -> set[str]:
        """Returns the names, as ledgers have them, of the replicas that are to be replaced."""
        return self.names(lambda replica: not replica.current)

    def names(self, chosen: Callable[[ReplicaFacts], bool]) -> set[str]:
        """Returns the names, as ledgers have them, of the chosen replicas."""
        records = self._runtime.replicas(self._model)
        return {record.name for record in records if chosen(self.facts_of(record))}

    def draining(self) -> list[ReplicaFacts]:
        """Returns the replicas that are leaving, and still have requests."""
        status, fleet = self._model.status, self._fleet
        known = {replica.pod: replica.gpus[0] for replica in (*status.replicas, *status.draining)}
        facts = (
            ReplicaFacts(name, record.gpus, None, fleet.report(record.name), fleet.grant(gpu, record.name))
            for name, gpu in known.items()
            for record in fleet.replicas_on(gpu)
            if record.leaving and (record.model, record.display_name) == (self._model.key, name)
        )
        return [replica for replica in facts if replica.report and replica.report.demand.requests]

    def facts_of(self, record: ReplicaRecord) -> ReplicaFacts:
        fleet, pool, report = self._fleet, self._pool, self._fleet.report(record.name)
        gpus = [pool.gpus[name] for name in record.gpus if name in pool.gpus]
        availabilities = list(map(pool.availability, record.gpus))
        worst = sickest(gpus) if all(each.pooled for each in availabilities) else None
        in_service = worst is not None and keeps_replicas(worst)
        as_specified = in_service and self._is_as_specified(record, gpus, self._present)
        fallback = self.fallback
        # A node that only the API server has lost makes its Pods look unready, and they serve all the same.
        up = record.up or (report is not None and availabilities[0].cut_off)
        return ReplicaFacts(
            name=record.display_name,
            gpus=record.gpus,
            url=record.url if up and not any(map(eviction, gpus)) else None,
            report=report,
            grant=fleet.grant(record.gpus[0], record.name),
            current=as_specified and record.release == self._runtime.release,
            awaits_upgrade=as_specified and record.release != self._runtime.release,
            fallback=in_service
            and fallback is not None
            and record.release == fallback.runtime.release
            and self._is_as_specified(record, gpus, fallback),
            trouble=self._trouble(record),
            lateness=fleet.max_wait_missed(record.name),
            has_served=record.display_name in self._served,
            # This waits for the engine, so that a bad image or a failed download costs the old one nothing.
            crowds=record.bounds.displaces and report is not None and report.demand.load,
            closed_gpu=None if in_service else worst.metadata.name if worst else record.gpus[0],
            evicted=bool(worst and eviction(worst)),
            images=record.bounds.images,
            served_names=self._earlier_names(record),
        )

    def _earlier_names(self, record: ReplicaRecord) -> list[str] | None:
        if self.fallback and record.inputs == self.fallback.inputs:
            names = self.fallback.model.served_names
            return None if names == self._model.served_names else names
        known = (each for each in self._model.status.replicas if each.pod == record.display_name)
        return next((each.served_names for each in known), None)

    def _trouble(self, record: ReplicaRecord) -> Problem | None:
        """A lack of memory passes by itself if a pool is about to yield, so requests may as well wait."""
        if isinstance(record.trouble, Shortage) and (
            record.bounds.reclaimable or self._reclaimer.of(self._model)
        ):
            return MAKING_ROOM
        return record.trouble or self._fleet.link_error(record.name)

    def _is_as_specified(self, record: ReplicaRecord, gpus: list[SharedGPU], revision: Revision) -> bool:
        statuses = (gpu.status for gpu in gpus)
        devices = tuple(engine_device(each.device_kind, each.uuid, each.capacity_bytes) for each in statuses)
        return (
            (record.inputs, record.devices) == (revision.inputs, devices)
            and revision.claims <= record.claims
            and all(revision.model.spec.gpu.selector.matches(gpu.metadata.labels) for gpu in gpus)
            and not self._mover.moves(record.name)
            and not self._reclaimer.replaces(record)
        )
