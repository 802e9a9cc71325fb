"""Puts the controllers together, and runs them."""

import asyncio

from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_controller import GpuController
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.model_controller import ModelController
from hotseat_operator.control.queue import FailureHandler, log_failure
from hotseat_operator.control.rebalancer import Mover, Rebalancer
from hotseat_operator.control.reclaimer import Reclaimer
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.control.scaling.autoscaler import Autoscaler
from hotseat_operator.control.scaling.idle_sizings import IdleSizings
from hotseat_operator.control.scaling.scaler import Scaler
from hotseat_operator.control.triggers import Triggers


class Controllers:
    """The model controller, the GPU controller, the autoscaler and the rebalancer, over one runtime."""

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        pool: GpuPool,
        admission: Admission,
        triggers: Triggers,
        health: HealthSettings,
    ) -> None:
        mover = Mover()
        reclaimer = Reclaimer(fleet, pool, admission, triggers.model_queue)
        self.autoscaler = Autoscaler(runtime, fleet, admission, triggers.model_queue)
        scaler = Scaler(self.autoscaler, IdleSizings(runtime, admission.models, triggers.model_queue), pool)
        self.models = ModelController(runtime, fleet, pool, admission, mover, reclaimer, scaler)
        self.gpus = GpuController(pool.provider, runtime, fleet, triggers, health)
        self.rebalancer = Rebalancer(mover, runtime, pool, admission, triggers.model_queue)
        self._triggers = triggers

    async def run(self, failed: FailureHandler = log_failure) -> None:
        """Works the queues off, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._triggers.gpu_queue.run(self.gpus.reconcile, workers=4, failed=failed))
            tasks.create_task(self._triggers.model_queue.run(self.models.reconcile, workers=8, failed=failed))
            tasks.create_task(self._triggers.status_queue.run(self.models.refresh, workers=1, failed=failed))
            tasks.create_task(self.autoscaler.run())
            tasks.create_task(self.rebalancer.run())
