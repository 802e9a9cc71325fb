"""The controllers' `Runtime` on one machine, where a replica is a child process."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hotseat_engine.contract import ModelSize, Problem, Report, Sizing
from hotseat_operator.api.conditions import holds
from hotseat_operator.api.engine_flags import adapter_claims, claim_of
from hotseat_operator.api.model_deployment import ModelDeployment, Status
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.runtime import Defect, Preparation, SizingRequest, SizingResult
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.local.engines import SharedSizings
from hotseat_operator.local.gpus import Gpus
from hotseat_operator.local.model_log import ModelLog
from hotseat_operator.local.platform import MemoryPlatform
from hotseat_operator.local.replica import ReplicaProcess
from hotseat_operator.local.start_queue import QUEUED, StartQueue
from hotseat_operator.policy.lifecycle.inputs import sizing_inputs
from hotseat_operator.policy.lifecycle.status import ReplicaFacts, desired_replicas
from hotseat_operator.policy.placement.choice import Bounds, Placement, eligible, host_needs
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.host_pool import Ceiling
from hotseat_shared.linux.host_memory import available_memory

log = logging.getLogger(__name__)


class ProcessRuntime:
    """Owns the processes of all replicas and sizing jobs. `control/runtime.py` says what each method is for.

    Read `replica.py` next.
    """

    # Engines end with `hotseat up`, so none is ever of an earlier release.
    release = ""

    def __init__(
        self,
        gpus: Gpus,
        fleet: Fleet,
        platform: MemoryPlatform,
        triggers: Triggers,
        folder: Path,
        models: Mapping[str, ModelDeployment],
        store: Callable[[str, Status], None],
        starts: StartQueue,
    ) -> None:
        """`store` is given each model's key with its new status."""
        self.logs: dict[str, ModelLog] = {}
        self._starts = starts
        self._gpus = gpus
        self._fleet = fleet
        self._platform = platform
        self._triggers = triggers
        self._folder = folder
        self._models = models
        self._store = store
        # The host memory for all engines, besides the CPU devices. It is read before any of them has started.
        devices = (gpu.status for gpu in gpus.gpus.values())
        self._memory = available_memory() - sum(
            each.capacity_bytes for each in devices if each.device_kind == "cpu"
        )
        self._processes: dict[str, ReplicaProcess] = {}
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._sizings = SharedSizings()
        # By model and sizing inputs, the jobs whose results are yet to be taken.
        self._sizing_jobs: defaultdict[str, dict[str, asyncio.Future[Sizing]]] = defaultdict(dict)
        self._to_run: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]] = asyncio.Queue()

    async def run(self) -> None:
        """Runs the replicas and the sizing jobs until cancelled, and then ends them."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task((await self._to_run.get())())

    def put_model(self, model: ModelDeployment) -> None:
        """Prepares for a new or changed model. Files may have changed too, so it shares no old sizing."""
        self.logs.setdefault(model.key, ModelLog())
        self._sizings = SharedSizings()
        jobs, inputs = self._sizing_jobs[model.key], sizing_inputs(model)
        self._sizing_jobs[model.key] = {inputs: jobs[inputs]} if inputs in jobs else {}

    def remove_model(self, key: str) -> None:
        """Retires the replicas of a model that has been deleted, as a cluster's garbage collector would."""
        for process in self._processes.values():
            if process.record.model == key:
                process.retire()
        self._sizing_jobs.pop(key, None)
        self._starts.remove(key)
        self.logs.pop(key).close()

    def settings_of(self, replica: ReplicaRecord) -> Mapping[str, Any]:
        return {}

    def with_settings(self, release: str, settings: Mapping[str, Any]) -> "ProcessRuntime":
        return self

    def replicas(self, model: ModelDeployment) -> list[ReplicaRecord]:
        records = (process.record for process in self._processes.values())
        return [record for record in records if record.model == model.key and not record.leaving]

    async def prepare(self, model: ModelDeployment) -> Preparation:
        if claim_of(model.spec) and model.spec.replicas:
            advice = f"{model.spec.model} needs a cluster; name a folder instead"
            return Preparation(obstacle=Problem("Unsupported", advice))
        advice = "a pvc:// source needs a cluster; name a folder instead"
        unusable = dict.fromkeys(adapter_claims(model.spec), Problem("Unsupported", advice))
        return Preparation(unusable_claims=unusable)

    async def size(self, model: ModelDeployment, request: SizingRequest) -> SizingResult | Problem | None:
        """A job here needs no GPU in service, so it waits only if no GPU at all could take the model."""
        usable = eligible(model, [GpuLoad.of(gpu, [], None) for gpu in self._gpus.gpus.values()])
        if isinstance(usable, Problem):
            return usable
        jobs, inputs = self._sizing_jobs[model.key], sizing_inputs(model)
        if inputs in jobs and jobs[inputs].done():
            return SizingResult(f"{model.key}-size", jobs.pop(inputs).result())
        if inputs not in jobs and request.is_due:
            # Another try after a failure skips the queue, so that the status keeps showing the failure.
            if request.last_job is None and not self._starts.admits(model.key):
                return QUEUED
            jobs[inputs] = asyncio.Future()
            self._to_run.put_nowait(partial(self._run_sizing, model, jobs[inputs]))
        return None

    async def pool_ceilings(
        self, model: ModelDeployment, placement: Placement, predecessors: Collection[str]
    ) -> list[Ceiling]:
        """No scheduler knows what other programs take, so all ranks get equal shares of what they left."""
        ranks = sum(desired_replicas(each) * each.spec.gpu.count for each in self._models.values())
        count, kind = model.spec.gpu.count, self._gpus.gpus[placement.gpu].status.device_kind
        needs = host_needs(model.spec, replace(placement, floor=0), kind)
        return [
            Ceiling(
                self._memory * count // max(ranks, count) - needs, "the memory that this machine has free"
            )
        ]

    async def lacking_on(self, node: str, model: ModelDeployment, requested: int) -> int | None:
        """Nothing but placement refuses a process."""
        return 0

    async def start(
        self, model: ModelDeployment, size: ModelSize, placement: Placement, *, displaces: bool
    ) -> Problem | None:
        if not self._starts.admits(model.key):
            return QUEUED
        name = f"{model.key}-{next(self._numbers[model.key])}"
        gpus = [self._gpus.gpus[gpu].status for gpu in placement.gpus]
        process = ReplicaProcess(
            name,
            model,
            size,
            placement,
            gpus,
            self._triggers.put_replica,
            self.logs[model.key],
            displaces=displaces,
        )
        self._processes[name] = process
        self._triggers.put_replica(process.record)
        self._to_run.put_nowait(partial(self._run_replica, process))
        return None

    async def enlarge(self, model: ModelDeployment, replica: ReplicaRecord, bounds: Bounds) -> None:
        if process := self._processes.get(replica.name):
            process.enlarge(bounds)

    async def stop(self, model: ModelDeployment, replica: ReplicaRecord, why: str) -> None:
        self._processes[replica.name].tell(f"it leaves: {why}")
        self._processes[replica.name].retire()

    async def kill(self, name: str, why: str) -> None:
        if (process := self._processes.get(name)) and process.kill():
            process.tell(f"it is killed: {why}")

    def defect(self, replica: ReplicaRecord, report: Report | None) -> Defect | None:
        """There is never one, since an engine that ends is started again in place."""
        return None

    def may_upgrade(self, model: ModelDeployment, replica: ReplicaRecord) -> bool:
        return True

    async def guard(self, model: ModelDeployment, replicas: list[ReplicaFacts]) -> Problem | None:
        """Nothing is needed, since engines listen on loopback and nothing evicts them."""
        return None

    async def publish(self, model: ModelDeployment, status: Status, *, exposed: bool) -> None:
        if not holds(status.conditions, "Progressing"):
            self._starts.finish(model.key)
        self._store(model.key, status)

    async def announce(self, model: ModelDeployment, reason: str, message: str, *, routine: bool) -> None:
        self.logs[model.key].write(model.key, f"{reason}: {message}")
        if routine:
            log.info("%s: %s", model.key, message)
        else:
            log.warning("%s", message)

    async def _run_sizing(self, model: ModelDeployment, result: asyncio.Future[Sizing]) -> None:
        sizing = await self._sizings.size(model.spec)
        if sizing.problem and model.key in self.logs:
            self.logs[model.key].write(
                f"{model.key}-size", f"{sizing.problem.reason}: {sizing.problem.message}"
            )
        result.set_result(sizing)
        self._triggers.model_queue.add(model.key)

    async def _run_replica(self, process: ReplicaProcess) -> None:
        await process.run(self._folder, lambda: self._fleet.report(process.record.name) is not None)
        del self._processes[process.record.name]
        self._platform.gone.add(process.record.uid)
        self._triggers.remove_replica(process.record)
        # Its room may be what another model lacked.
        self._triggers.review_models()
