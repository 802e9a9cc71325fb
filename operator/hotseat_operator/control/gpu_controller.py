"""Reconciles a SharedGPU: its health, its cordon and who holds it, and the end of silent replicas."""

from dataclasses import dataclass

from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter.arbiter import SILENCE_SECONDS
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import Lease
from hotseat_operator.control.runtime import GpuFindings, GpuProvider, Runtime
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.policy.cordon import UNDEAD, assess, breaker, has_reason, suspicion

_AGAIN_SECONDS = 15.0


@dataclass(frozen=True)
class GpuController:
    """It has no state of its own. The rules that it applies are in `policy/cordon.py`."""

    provider: GpuProvider
    runtime: Runtime
    fleet: Fleet
    triggers: Triggers
    settings: HealthSettings

    async def reconcile(self, name: str) -> float | None:
        """Returns the seconds until the GPU is due again, if nothing changes before."""
        if (gpu := self.provider.gpus.get(name)) is None:
            return None
        if lease := self.fleet.lease(name):
            await self.provider.publish(gpu, self._findings(gpu, lease))
        self.triggers.refresh_gpu(name)
        for replica in self.fleet.silent(name):
            why = f"it kept GPU {name} from others, and did not answer for {SILENCE_SECONDS:.0f} s"
            await self.runtime.kill(replica, why)
        patience = self.provider.agent_contact(gpu).patience
        return min(patience, _AGAIN_SECONDS) if patience > 0 else _AGAIN_SECONDS

    def _findings(self, gpu: SharedGPU, lease: Lease) -> GpuFindings:
        name, fleet = gpu.metadata.name, self.fleet
        assessment = assess(
            gpu,
            self.settings,
            tripped=breaker(gpu, self.provider.gpus.values(), self.settings),
            silence=self.provider.agent_contact(gpu).silence,
            undead=self._undead(gpu),
        )
        reports = [fleet.report(replica.name) for replica in fleet.replicas_on(name)]
        return GpuFindings(assessment, suspicion(reports), lease, fleet.bookings(name), fleet.departed(name))

    def _undead(self, gpu: SharedGPU) -> str | None:
        """Returns a replica that was stopped long ago, and may still hold the GPU's memory."""
        if has_reason(gpu, UNDEAD):
            # The arbiter's clock starts again with the operator, so an earlier finding stands without it.
            overdue = [booking.replica for booking in self.fleet.bookings(gpu.metadata.name) if booking.bytes]
        else:
            overdue = self.fleet.unaccounted(gpu.metadata.name)
        for name in overdue:
            if (replica := self.fleet.replica(name)) is None or replica.leaving:
                return name
        return None
