"""Puts the controllers together for this machine."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.controllers import Controllers
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.local.gpus import Gpus
from hotseat_operator.local.platform import MemoryPlatform
from hotseat_operator.local.process_runtime import ProcessRuntime
from hotseat_operator.policy.lifecycle.caps import Caps


class Machine:
    """Stands in for the API server: it owns the models, and the gateway's directory of them.

    It calls `changed` whenever the overview may have. Read `control/controllers.py` next.
    """

    def __init__(
        self, gpus: Gpus, fleet: Fleet, platform: MemoryPlatform, folder: Path, changed: Callable[[], None]
    ) -> None:
        self.directory = Directory()
        self.gpus = gpus
        self._fleet = fleet
        self._changed = changed
        # When each model was first put.
        self._created: dict[str, str] = {}
        self._admission = admission = Admission(Caps())
        pool = GpuPool(gpus, fleet)
        self._triggers = triggers = Triggers(fleet, pool, admission, batch_writes=False)
        self._runtime = ProcessRuntime(gpus, fleet, platform, triggers, folder, admission.models, self._store)
        self._controllers = Controllers(self._runtime, fleet, pool, admission, triggers, gpus.settings)
        gpus.subscribe(self._gpu_changed)
        for name in gpus.gpus:
            self._gpu_changed(name)

    async def run(self) -> None:
        """Runs until cancelled, and then ends every engine."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.gpus.run())
            await self.gpus.until_probed()
            for part in (self._runtime, self._controllers):
                tasks.create_task(part.run())

    def put_model(self, model: ModelDeployment) -> None:
        created = self._created.setdefault(model.key, datetime.now(UTC).isoformat())
        self._triggers.put_model(model, created)
        self.directory.put(model)

    async def set_cordon(self, name: str, request: CordonRequest) -> None:
        """Returns once the GPU's conditions show the outcome."""
        self.gpus.set_cordon(name, request)
        await self._controllers.gpus.reconcile(name)

    @property
    def hopeless(self) -> bool:
        """Whether no model has a replica, and waiting will not change that."""
        return all(map(self._is_hopeless, self._admission.models.values()))

    def overview(self) -> Overview:
        gpus = []
        for name, gpu in self.gpus.gpus.items():
            lease = self._fleet.lease(name)
            turns = {"holder": lease.holder, "transitions": lease.transitions} if lease else {}
            gpus.append(
                GpuOverview.of(gpu).model_copy(update=turns | {"bookings": self._fleet.bookings(name)})
            )
        return Overview(gpus=gpus, models=list(map(ModelOverview.of, self._admission.models.values())))

    def _is_hopeless(self, model: ModelDeployment) -> bool:
        unplaced = self._controllers.models.unplaced(model.key)
        return not model.status.replicas and unplaced is not None and not unplaced.transient

    def _store(self, model: ModelDeployment) -> None:
        """Takes in a model with a new status, without making it due again."""
        self._admission.put(model, self._created[model.key])
        self.directory.put(model)
        self._changed()

    def _gpu_changed(self, name: str) -> None:
        self._triggers.gpu_changed(name)
        self._changed()
