"""Puts the controllers together for this machine."""

import asyncio
import os
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from hotseat_operator.api.gpu_health import CordonRequest
from hotseat_operator.api.model_deployment import ModelDeployment, Status
from hotseat_operator.api.views.changes import GIVEN_AS, Outcome
from hotseat_operator.api.views.overview import GpuOverview, ModelOverview, Overview
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.controllers import Controllers
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.local.gpus import Gpus
from hotseat_operator.local.model_log import ModelLog
from hotseat_operator.local.platform import MemoryPlatform
from hotseat_operator.local.process_runtime import ProcessRuntime
from hotseat_operator.local.start_queue import StartQueue
from hotseat_operator.policy.lifecycle.caps import Caps


class Machine:
    """Stands in for the API server: it owns the models, and the gateway's directory of them.

    It calls `changed` whenever the overview may have. `requested` holds the keys of the models and adapters
    that have open requests. Read `control/controllers.py` next.
    """

    def __init__(
        self,
        gpus: Gpus,
        fleet: Fleet,
        platform: MemoryPlatform,
        folder: Path,
        changed: Callable[[], None],
        requested: Iterable[str],
        models: list[ModelDeployment],
    ) -> None:
        self.directory = Directory(lambda key: self._controllers.autoscaler.wake(key))
        self.gpus = gpus
        self._fleet = fleet
        self._changed = changed
        # When each model was first put.
        self._created: dict[str, str] = {}
        self._requested = requested
        self._has_served = False
        self._admission = admission = Admission(Caps())
        pool = GpuPool(gpus, fleet)
        self._triggers = triggers = Triggers(fleet, pool, admission, batch_writes=False)
        self._starts = StartQueue(self._places, self._requested_models, triggers.model_queue.add)
        self._runtime = ProcessRuntime(
            gpus, fleet, platform, triggers, folder, admission.models, self._store, self._starts
        )
        self._controllers = Controllers(self._runtime, fleet, pool, admission, triggers, gpus.settings)
        gpus.subscribe(self._gpu_changed)
        for name in gpus.gpus:
            self._gpu_changed(name)
        for model in models:
            self.apply(model)
        # It has models, and nobody has changed them since its start.
        self._as_started = bool(models)

    async def run(self) -> None:
        """Runs until cancelled, and then ends every engine."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.gpus.run())
            await self.gpus.until_probed()
            for part in (self._runtime, self._controllers, self._starts):
                tasks.create_task(part.run())

    def apply(self, wanted: ModelDeployment) -> Outcome:
        """Adds or replaces a model. As in a cluster, its status stays, and a new spec is a new generation."""
        self._as_started = False
        before = self.directory.models.get(wanted.key)
        is_new_spec = before is None or before.spec.dump() != wanted.spec.dump()
        generation = ((before and before.metadata.generation) or 0) + is_new_spec
        metadata = wanted.metadata.model_copy(update={"uid": None, "generation": generation})
        if before and before.metadata.dump() == metadata.dump():
            return "unchanged"
        model = wanted.model_copy(
            update={"metadata": metadata, "status": before.status if before else Status()}
        )
        created = self._created.setdefault(model.key, datetime.now(UTC).isoformat())
        self._runtime.put_model(model)
        self._triggers.put_model(model, created)
        self.directory.put(model)
        self._changed()
        return "configured" if before else "created"

    def delete(self, key: str) -> None:
        """The model takes no more requests. Its replicas finish those that they have."""
        self._as_started = False
        del self._created[key]
        self._triggers.remove_model(key)
        self.directory.remove(key)
        self._runtime.remove_model(key)
        self._changed()

    def find(self, name: str, namespace: str | None) -> ModelDeployment | None:
        """Finds a model by its name, by `namespace/name`, or by the argument that `hotseat up` got for it."""
        models = self.directory.models
        found = [models.get(f"{namespace or 'default'}/{name}"), models.get(name)]
        found += [each for each in models.values() if (each.metadata.annotations or {}).get(GIVEN_AS) == name]
        return next((each for each in found if each and namespace in (None, each.metadata.namespace)), None)

    def log_of(self, key: str) -> ModelLog:
        return self._runtime.logs[key]

    def close_logs(self) -> None:
        """Ends the requests that follow a log, which would otherwise never end."""
        for log in self._runtime.logs.values():
            log.close()

    async def set_cordon(self, name: str, request: CordonRequest) -> None:
        """Returns once the GPU's conditions show the outcome."""
        self.gpus.set_cordon(name, request)
        await self._controllers.gpus.reconcile(name)

    @property
    def hopeless(self) -> bool:
        """Whether none of the models that it was started with can be served. A change makes it stay."""
        return self._as_started and all(map(self._is_hopeless, self._admission.models.values()))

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

    def _places(self) -> int:
        """How many models may start at once. If there are more than cores, the first goes alone."""
        cores = len(os.sched_getaffinity(0))
        return cores if self._has_served or len(self._created) <= cores else 1

    def _requested_models(self) -> set[str]:
        return {"/".join(key.split("/")[:2]) for key in self._requested}

    def _store(self, key: str, status: Status) -> None:
        """Takes in a model's new status, without making it due again."""
        if key not in self._created:
            return
        self._has_served |= any(replica.has_served for replica in status.replicas)
        model = self.directory.models[key].model_copy(update={"status": status})
        self._admission.put(model, self._created[key])
        self.directory.put(model)
        self._changed()

    def _gpu_changed(self, name: str) -> None:
        self._triggers.gpu_changed(name)
        self._changed()
