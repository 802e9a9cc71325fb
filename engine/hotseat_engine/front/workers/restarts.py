"""What a replica makes of its workers' deaths: a report of each, and how soon the next may start."""

import logging
import secrets
import time
from dataclasses import dataclass

from hotseat_engine.contract import SICK_GPU_SIGNS, Crash, Problem
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, Heartbeat

log = logging.getLogger(__name__)

# The pauses after deaths in a row that no request explains. After these the replica says `Failed`.
_QUICK_PAUSES = (0.0, 0.0, 0.5, 1.0)
_LONGEST_PAUSE = 60
# A load that hangs holds its device for a whole time-out. The pause after it grows to this many of those.
_LONGEST_HANG_PAUSE = 8
# A token ends a row of deaths. So does a worker that dies idle, after ten seconds' worth of beats.
_SOUND_BEATS = 10 / BEAT_SECONDS
_REPORTED = 8
# Longer than the health watch needs to confirm a fault.
_CORDON_SECONDS = 30.0


@dataclass
class Restarts:
    crashes: tuple[Crash, ...] = ()
    in_a_row: int = 0
    # The loads that have hung since one last succeeded, with no fallback left to try.
    hung_loads: int = 0
    _first_sign: float | None = None

    @property
    def suspects_gpu(self) -> bool:
        """This row of deaths has lately begun to look like a sick GPU's."""
        return self._first_sign is not None and time.monotonic() < self._first_sign + _CORDON_SECONDS

    def report(self, fault: Problem, rank: int | None, heartbeat: Heartbeat) -> None:
        who = "all ranks" if rank is None else f"rank {rank}"
        crash = Crash(secrets.token_hex(6), fault.reason, f"{who}, {heartbeat.where}: {fault.message}")
        log.error("%s: %s", crash.reason, crash.message)
        self.crashes = (*self.crashes, crash)[-_REPORTED:]

    def count(self, fault: Problem, heartbeat: Heartbeat) -> tuple[float, bool]:
        """For a death that no request explains: the pause before the next try, and if it is `Failed`."""
        self.in_a_row = (
            1 if heartbeat.doing == "idle" and heartbeat.count > _SOUND_BEATS else self.in_a_row + 1
        )
        if self.in_a_row == 1:
            self._first_sign = None
        if fault.reason in SICK_GPU_SIGNS:
            self._first_sign = self._first_sign or time.monotonic()
        late = self.in_a_row - (len(_QUICK_PAUSES) if fault.transient else 0)
        return (min(2**late, _LONGEST_PAUSE), True) if late > 0 else (_QUICK_PAUSES[self.in_a_row - 1], False)

    def count_hung_load(self, timeout: float) -> float:
        """The pause in which the replica is `Failed`, and leaves its device to others. The first has none."""
        self.hung_loads += 1
        return timeout * min(1 << self.hung_loads - 1, _LONGEST_HANG_PAUSE) if self.hung_loads > 1 else 0.0
