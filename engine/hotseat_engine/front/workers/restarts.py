"""The record of a replica's crashes, and the rules for how soon the next workers may start. Pure."""

from dataclasses import dataclass, replace

from hotseat_engine.contract import SICK_GPU_SIGNS, Crash, Problem
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, Heartbeat
from hotseat_shared.backoff import Backoff

# The pauses after the first transient faults in a row. After these the replica is `Failed`, and backs off.
_QUICK_PAUSES = (0.0, 0.0, 0.5, 1.0)
_FAILED_BACKOFF = Backoff(first=2, longest=60)
# A load that hangs holds its device for a whole time-out, so the pause after it is counted in time-outs.
_HUNG_LOAD_BACKOFF = Backoff(first=2, longest=8)
# A token ends a row of deaths. So does a worker that dies idle, after ten seconds' worth of heartbeats.
_HEALTHY_BEATS = 10 / BEAT_SECONDS
_REPORTED_CRASHES = 8
# This is longer than the node agent's health watch needs to confirm a fault.
_CORDON_SECONDS = 30.0


@dataclass(frozen=True)
class Restarts:
    # The latest crashes, oldest first.
    crashes: tuple[Crash, ...] = ()
    # The deaths in a row that no request explains.
    in_a_row: int = 0
    # The loads that have hung since one last succeeded, with no fallback left to try.
    hung_loads: int = 0
    # When this row of deaths first showed a sign of a sick GPU.
    gpu_suspected_at: float | None = None

    def suspects_gpu(self, now: float) -> bool:
        """True if the GPU began to look sick so recently that a cordon may still be on its way."""
        return self.gpu_suspected_at is not None and now < self.gpu_suspected_at + _CORDON_SECONDS

    def with_crash(self, crash: Crash) -> "Restarts":
        return replace(self, crashes=(*self.crashes, crash)[-_REPORTED_CRASHES:])

    def after_death(self, fault: Problem, heartbeat: Heartbeat, now: float) -> "Restarts":
        """Counts a death that no request explains."""
        was_healthy = heartbeat.activity == "idle" and heartbeat.count > _HEALTHY_BEATS
        in_a_row = 1 if was_healthy else self.in_a_row + 1
        suspected_at = self.gpu_suspected_at if in_a_row > 1 else None
        if suspected_at is None and fault.reason in SICK_GPU_SIGNS:
            suspected_at = now
        return replace(self, in_a_row=in_a_row, gpu_suspected_at=suspected_at)

    def pause_after(self, fault: Problem) -> tuple[float, bool]:
        """The pause after the death that was counted last, and whether the replica is now `Failed`."""
        failures = self.in_a_row - (len(_QUICK_PAUSES) if fault.transient else 0)
        if failures > 0:
            return _FAILED_BACKOFF.delay(failures), True
        return _QUICK_PAUSES[self.in_a_row - 1], False

    def pause_after_hung_load(self, load_timeout: float) -> float:
        """The pause after the hung load that was counted last. The first one is retried at once."""
        return load_timeout * _HUNG_LOAD_BACKOFF.delay(self.hung_loads - 1)
