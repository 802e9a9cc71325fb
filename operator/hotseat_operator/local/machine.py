"""Runs ModelDeployments on this machine: sizes each, places its replicas, and keeps their engines running."""

import asyncio
import contextlib
import logging
import secrets
import time
from asyncio.subprocess import Process
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hotseat_engine.contract import UID_VARIABLE, ModelSize, Problem
from hotseat_operator.api.engine_flags import claim_of, serve_flags
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.api.shared_gpu import gpu_labels
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import Member
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.health.devices import Device, engine_device
from hotseat_operator.local import engines
from hotseat_operator.local.devices import node_name
from hotseat_operator.policy.placement import Placement, Resident, Site, eligible, place
from hotseat_operator.policy.sizing import retry_delay
from hotseat_operator.policy.summary import SIZING, ReplicaFacts, summarize
from hotseat_operator.policy.terms import Terms

log = logging.getLogger(__name__)

_LONGEST_RESTART_SECONDS = 60
# How long an engine may give no report: at its start, and after it has given one.
_START_SECONDS, _SILENT_SECONDS = 120, 10


@dataclass
class _Replica:
    name: str
    placement: Placement
    url: str | None = None
    trouble: Problem | None = None


@dataclass
class _Model:
    resource: ModelDeployment
    unplaced: Problem | None
    replicas: list[_Replica] = field(default_factory=list)


class Machine:
    def __init__(
        self,
        models: list[ModelDeployment],
        devices: dict[str, Device],
        folder: Path,
        changed: Callable[[], None],
    ) -> None:
        self.directory = Directory()
        self._models = {model.key: _Model(model, SIZING if model.spec.replicas else None) for model in models}
        self._devices = devices
        self._folder = folder
        self._changed = changed
        self._owners: dict[str, _Model] = {}
        self._ports: set[int] = set()
        self._fleet: Fleet

    async def run(self, fleet: Fleet) -> None:
        """Runs until cancelled. `fleet` must tell `heard`."""
        self._fleet = fleet
        for name, device in self._devices.items():
            fleet.set_gpu(name, device.capacity)
        async with asyncio.TaskGroup() as tasks:
            for model in self._models.values():
                self._publish(model)
                if model.resource.spec.replicas:
                    tasks.create_task(self._run_model(model))

    def heard(self, gpu: str, replicas: list[str]) -> None:
        for replica in replicas:
            self._publish(self._owners[replica])

    @property
    def hopeless(self) -> bool:
        """No model has a replica, and waiting will not change that."""
        return all(
            not model.replicas and model.unplaced and not model.unplaced.transient
            for model in self._models.values()
        )

    def overview(self) -> Overview:
        gpus = []
        for name, device in self._devices.items():
            lease = self._fleet.lease(name)
            gpus.append(
                GpuOverview(
                    name=name,
                    product=device.product,
                    capacity_bytes=device.capacity,
                    cordoned=False,
                    holder=lease.holder if lease else None,
                    transitions=lease.transitions if lease else 0,
                    bookings=self._fleet.bookings(name),
                )
            )
        return Overview(
            gpus=gpus, models=[ModelOverview.of(model.resource) for model in self._models.values()]
        )

    async def _run_model(self, model: _Model) -> None:
        size = await self._size(model)
        async with asyncio.TaskGroup() as tasks:
            while size and len(model.replicas) < model.resource.spec.replicas:
                placement = place(model.resource, size, self._sites())
                model.unplaced = placement if isinstance(placement, Problem) else None
                if isinstance(placement, Problem):
                    break
                replica = _Replica(f"{model.resource.key}-{len(model.replicas)}", placement)
                model.replicas.append(replica)
                self._owners[replica.name] = model
                tasks.create_task(self._run_replica(model, replica, size))
            self._publish(model)

    async def _size(self, model: _Model) -> ModelSize | None:
        spec = model.resource.spec
        if claim_of(spec):
            model.unplaced = Problem("Unsupported", f"{spec.model} needs a cluster; name a folder instead")
            return None
        if isinstance(sites := eligible(model.resource, self._sites()), Problem):
            model.unplaced = sites
            return None
        failures = 0
        while (sizing := await engines.size(spec)).problem:
            model.unplaced, failures = sizing.problem, failures + 1
            self._publish(model)
            await asyncio.sleep(retry_delay(sizing.problem, failures))
        return sizing.size

    async def _run_replica(self, model: _Model, replica: _Replica, size: ModelSize) -> None:
        """Like a Pod's container, a dead engine starts again as the same replica, in the same folder."""
        gpu, uid, pause = replica.placement.gpu, secrets.token_hex(16), 0
        device, terms = self._devices[gpu], Terms.of(model.resource.spec)
        while True:
            port, control_port = engines.free_ports(2, self._ports)
            flags = serve_flags(
                model.resource,
                size,
                device=engine_device(device.kind, device.uuid, device.capacity),
                max_model_len=replica.placement.footprint.max_model_len,
                host=engines.HOST,
                port=port,
                control_port=control_port,
                state_dir=self._folder / uid,
            )
            environment = {UID_VARIABLE: uid} | (
                {"CUDA_VISIBLE_DEVICES": device.uuid} if device.kind == "cuda" else {}
            )
            began, last_words = time.monotonic(), ""
            async with engines.engine(flags, environment) as process, asyncio.TaskGroup() as tasks:
                probing = tasks.create_task(self._kill_if_frozen(replica.name, process))
                replica.url = f"http://{engines.HOST}:{port}"
                self._fleet.set_member(
                    Member(replica.name, uid, gpu, terms, f"http://{engines.HOST}:{control_port}")
                )
                self._publish(model)
                while process.stderr and (line := await process.stderr.readline()):
                    last_words = line.decode(errors="replace").rstrip()
                    level = logging.INFO if " INFO " in last_words[:32] else logging.WARNING
                    log.log(level, "%s: %s", replica.name, last_words)
                status = await process.wait()
                probing.cancel()
            self._ports -= {port, control_port}
            pause = 0 if time.monotonic() - began > _LONGEST_RESTART_SECONDS else pause
            log.warning(
                "%s: its engine ended with status %d; starting it again in %d s", replica.name, status, pause
            )
            replica.url = None
            replica.trouble = (
                Problem("EngineExited", f"its engine keeps ending: {last_words}") if pause > 2 else None
            )
            self._publish(model)
            await asyncio.sleep(pause)
            pause = min(2 * pause or 1, _LONGEST_RESTART_SECONDS)

    async def _kill_if_frozen(self, replica: str, process: Process) -> None:
        """Stands for a Pod's probes. The link's pings find a frozen front, and then there is no report."""
        silent, allowed = 0, _START_SECONDS
        while silent < allowed:
            await asyncio.sleep(1)
            silent, allowed = (0, _SILENT_SECONDS) if self._fleet.report(replica) else (silent + 1, allowed)
        log.warning("%s: its engine does not answer, and is killed", replica)
        with contextlib.suppress(ProcessLookupError):
            process.kill()

    def _sites(self) -> list[Site]:
        residents = [
            (
                replica.placement.gpu,
                Resident(key, replica.placement.floor, model.resource.spec.sharing.always_awake),
            )
            for key, model in self._models.items()
            for replica in model.replicas
        ]
        return [
            Site(
                name,
                device.kind,
                device.capacity,
                gpu_labels(node_name(), device.product),
                tuple(resident for gpu, resident in residents if gpu == name),
            )
            for name, device in self._devices.items()
        ]

    def _publish(self, model: _Model) -> None:
        facts = [
            ReplicaFacts(
                name=replica.name,
                gpu=replica.placement.gpu,
                url=replica.url,
                report=self._fleet.report(replica.name),
                grant=self._fleet.grant(replica.placement.gpu, replica.name),
                trouble=replica.trouble,
            )
            for replica in model.replicas
        ]
        status = summarize(model.resource, facts, unplaced=model.unplaced)
        model.resource = model.resource.model_copy(update={"status": status})
        self.directory.put(model.resource)
        self._changed()
