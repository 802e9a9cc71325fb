"""Runs ModelDeployments on this machine: sizes each, places its replicas, and moves them when they must."""

import asyncio
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.engine_flags import claim_of
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.local.engines import Sizer
from hotseat_operator.local.gpus import Gpus
from hotseat_operator.local.platform import MemoryPlatform
from hotseat_operator.local.replica import Replica
from hotseat_operator.policy.cordon import (
    eviction,
    keeps_replicas,
    only_place,
    sickest,
    suspicion,
    takes_replicas,
)
from hotseat_operator.policy.lifecycle.rollout import Standing, to_retire
from hotseat_operator.policy.lifecycle.sizing import retry_delay
from hotseat_operator.policy.lifecycle.status import SIZING, ReplicaFacts, summarize
from hotseat_operator.policy.placement import rebalance
from hotseat_operator.policy.placement.choice import Placement, eligible, host_memory, place
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident

log = logging.getLogger(__name__)


@dataclass
class _Model:
    resource: ModelDeployment
    unplaced: Problem | None
    size: ModelSize | None = None
    # Those that are not leaving.
    replicas: list[Replica] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    due: asyncio.Event = field(default_factory=asyncio.Event)


class Machine:
    def __init__(
        self, models: list[ModelDeployment], gpus: Gpus, folder: Path, changed: Callable[[], None]
    ) -> None:
        self.directory = Directory()
        self.platform = MemoryPlatform()
        self._models = {model.key: _Model(model, SIZING if model.spec.replicas else None) for model in models}
        self._gpus = gpus
        self._folder = folder
        self._changed = changed
        self._owners: dict[str, _Model] = {}
        self._suspicions: dict[str, str | None] = {}
        self._mover = rebalance.Mover()
        self._sizer = Sizer()
        self._fleet: Fleet

    async def run(self, fleet: Fleet) -> None:
        """Runs until cancelled. `fleet` must tell `heard`."""
        self._fleet, self._gpus.listener = fleet, self._gpus_changed
        self._gpus_changed()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._gpus.run())
            tasks.create_task(self._keep_balanced())
            for model in self._models.values():
                self._publish(model)
                if model.resource.spec.replicas:
                    tasks.create_task(self._run_model(model))

    def heard(self, gpu: str, replicas: list[str]) -> None:
        for model in filter(None, map(self._owners.get, replicas)):
            self._publish(model)
            if not all(map(self._is_current, model.replicas)):
                model.due.set()
        signs = suspicion(map(self._fleet.report, self._fleet.arbiters[gpu].states))
        if signs != self._suspicions.get(gpu):
            self._suspicions[gpu] = signs
            self._gpus.watch.probe_now()

    @property
    def hopeless(self) -> bool:
        """No model has a replica, and waiting will not change that."""
        return all(
            not model.replicas and model.unplaced and not model.unplaced.transient
            for model in self._models.values()
        )

    def overview(self) -> Overview:
        gpus = []
        for name, gpu in self._gpus.by_name.items():
            lease = self._fleet.lease(name)
            turns = {"holder": lease.holder, "transitions": lease.transitions} if lease else {}
            gpus.append(
                GpuOverview.of(gpu).model_copy(update=turns | {"bookings": self._fleet.bookings(name)})
            )
        return Overview(
            gpus=gpus, models=[ModelOverview.of(model.resource) for model in self._models.values()]
        )

    def _gpus_changed(self) -> None:
        for name, gpu in self._gpus.by_name.items():
            self._fleet.set_gpu(name, gpu.status.capacity_bytes, eviction(gpu))
        for model in self._models.values():
            model.due.set()
        self._changed()

    async def _keep_balanced(self) -> None:
        while True:
            await asyncio.sleep(rebalance.REVIEW_SECONDS)
            models = self._models.items()
            settled = {
                key: (each.resource, each.size)
                for key, each in models
                if each.size and rebalance.is_settled(each.resource)
            }
            before = self._mover.move
            if (move := self._mover.review(self._open_sites(), settled, time.monotonic())) != before:
                self._gpus_changed()
                if move:
                    log.warning("%s", move.why)

    async def _run_model(self, model: _Model) -> None:
        size = model.size = await self._size(model)
        self._publish(model)
        async with asyncio.TaskGroup() as tasks:
            while size:
                model.due.clear()
                self._retire(model, size)
                for replica in self._fill(model, size):
                    tasks.create_task(self._run_replica(model, replica))
                self._publish(model)
                await model.due.wait()

    async def _size(self, model: _Model) -> ModelSize | None:
        spec = model.resource.spec
        if claim_of(spec):
            model.unplaced = Problem("Unsupported", f"{spec.model} needs a cluster; name a folder instead")
            return None
        if isinstance(sites := eligible(model.resource, self._sites()), Problem):
            model.unplaced = sites
            return None
        failures = 0
        while (sizing := await self._sizer.size(spec)).problem:
            model.unplaced, failures = sizing.problem, failures + 1
            self._publish(model)
            await asyncio.sleep(retry_delay(sizing.problem, failures))
        return sizing.size

    def _retire(self, model: _Model, size: ModelSize) -> None:
        always_awake = model.resource.spec.sharing.always_awake
        standings = [
            Standing.of(self._facts(each), self._sickest(each.placement), crowds=always_awake)
            for each in model.replicas
        ]
        fits = isinstance(self._place(model, size), Placement)
        leaving = to_retire(standings, model.resource.spec.replicas, fits_elsewhere=fits)
        for replica in [each for each in model.replicas if each.name in leaving]:
            log.warning("%s leaves: %s", replica.name, leaving[replica.name])
            model.replicas.remove(replica)
            replica.retire()

    def _fill(self, model: _Model, size: ModelSize) -> Iterator[Replica]:
        model.unplaced = None
        while sum(map(self._is_current, model.replicas)) < model.resource.spec.replicas:
            placement = self._place(model, size)
            if isinstance(placement, Problem):
                model.unplaced = placement
                return
            replica = Replica(f"{model.resource.key}-{next(model.numbers)}", model.resource, size, placement)
            model.replicas.append(replica)
            yield replica

    def _place(self, model: _Model, size: ModelSize) -> Placement | Problem:
        moving = any(self._mover.moves(each.name) for each in model.replicas)
        # One that is evicted from one of its GPUs holds nothing on the others either.
        evicted = [each for each in model.replicas if eviction(self._sickest(each.placement))]
        choice = self._mover.place(model.resource, size, self._open_sites(evicted), moving=moving)
        if isinstance(choice, Placement):
            return choice
        anywhere = place(model.resource, size, self._sites(besides=model.replicas))
        if isinstance(anywhere, Placement) and not takes_replicas(gpu := self._sickest(anywhere)):
            return only_place(gpu, model.resource.metadata.name)
        return anywhere if isinstance(anywhere, Problem) else choice

    async def _run_replica(self, model: _Model, replica: Replica) -> None:
        self._owners[replica.name] = model
        gpus = [self._gpus.by_name[name].status for name in replica.placement.gpus]
        await replica.run(self._fleet, gpus, self._folder, lambda: self._publish(model))
        del self._owners[replica.name]
        self.platform.gone.add(replica.uid)
        self._fleet.drop_member(replica.name)
        # Its room may be what another model lacked.
        self._gpus_changed()

    def _is_current(self, replica: Replica) -> bool:
        return keeps_replicas(self._sickest(replica.placement)) and not self._mover.moves(replica.name)

    def _sickest(self, placement: Placement) -> SharedGPU:
        return sickest(self._gpus.by_name[name] for name in placement.gpus)

    def _open_sites(self, besides: list[Replica] | None = None) -> list[GpuLoad]:
        return [site for site in self._sites(besides) if takes_replicas(self._gpus.by_name[site.name])]

    def _sites(self, besides: list[Replica] | None = None) -> list[GpuLoad]:
        gpus, free = self._gpus.by_name, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        residents: dict[str, list[Resident]] = {name: [] for name in gpus}
        for model in self._models.values():
            for replica in (each for each in model.replicas if each not in (besides or [])):
                placed = replica.placement
                for name in placed.gpus:
                    residents[name].append(
                        self._fleet.resident(replica.member, placed.floor, placed.footprint.overhead)
                    )
                free -= host_memory(model.resource.spec, placed, gpus[placed.gpu].status.device_kind)
        return [GpuLoad.of(gpu, residents[name], free) for name, gpu in gpus.items()]

    def _facts(self, replica: Replica) -> ReplicaFacts:
        gpu = replica.placement.gpu
        return ReplicaFacts(
            name=replica.name,
            gpu=gpu,
            others=replica.placement.others,
            url=None if eviction(self._sickest(replica.placement)) else replica.url,
            report=self._fleet.report(replica.name),
            grant=self._fleet.grant(gpu, replica.name),
            current=self._is_current(replica),
            trouble=replica.trouble,
            lateness=self._fleet.problem(replica.name),
        )

    def _publish(self, model: _Model) -> None:
        status = summarize(model.resource, list(map(self._facts, model.replicas)), unplaced=model.unplaced)
        model.resource = model.resource.model_copy(update={"status": status})
        self.directory.put(model.resource)
        self._changed()
