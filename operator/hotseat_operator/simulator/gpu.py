"""A simulated GPU: the real arbiter, run in virtual time over a Lease in memory."""

import math
from collections import deque
from collections.abc import Coroutine, Generator
from dataclasses import dataclass, replace
from typing import Any

from hotseat_operator.arbiter.arbiter import Arbiter
from hotseat_operator.arbiter.platform import Lease
from hotseat_operator.simulator.batch import Job
from hotseat_operator.simulator.clock import Alarm, Clock, Compute, Lane
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.engine import Device, Engine


@dataclass(frozen=True)
class _Delay:
    """Awaiting this suspends a round. `Gpu._resume` gets the seconds, and goes on after them."""

    seconds: float

    def __await__(self) -> Generator[float, None, None]:
        yield self.seconds


class Leases:
    """The arbiters' `Platform`. It owns each GPU's Lease, and a write takes `write_seconds`."""

    def __init__(self) -> None:
        self.write_seconds = 0.0
        self._leases: dict[str, Lease] = {}

    async def read(self, gpu: str) -> Lease:
        return self._leases.setdefault(gpu, Lease(gpu, "0"))

    async def write(self, gpu: str, lease: Lease) -> Lease:
        await _Delay(self.write_seconds)
        self._leases[gpu] = replace(lease, version=str(int(lease.version) + 1))
        return self._leases[gpu]

    async def alive(self, gpu: str) -> dict[str, str]:
        """There is none to name, since every ledger begins before the first replica."""
        return {}

    def ended(self, gpu: str, uid: str) -> bool:
        """A simulated replica ends as soon as it is removed."""
        return True


class Gpu(Arbiter):
    """An arbiter with its device. In place of `Arbiter.run`, the simulator's clock runs its rounds."""

    def __init__(self, name: str, clock: Clock, costs: Costs, leases: Leases, peers: "Peers") -> None:
        super().__init__(name, costs.gpu_memory, leases, lambda: clock.now, peers)
        self.device = Device(clock, costs, Compute(clock), Lane(clock, costs.copy_rate))
        self._alarm = Alarm(clock, self._resume)
        # The round that is waiting for its write, and whether something has happened since it began.
        self._running: Coroutine[Any, None, float] | None = None
        self._poked = False
        self.poke()

    def submit(self, engine: Engine, job: Job) -> None:
        engine.submit(job)

    def poke(self) -> None:
        self._poked = True
        if self._running is None:
            self._alarm.set(self.device.clock.now)

    def _resume(self) -> None:
        """Begins a round, or goes on with the one whose write has ended."""
        if self._running is None:
            self._running, self._poked = self.step(), False
        try:
            seconds = self._running.send(None)
        except StopIteration as end:
            self._running, now = None, self.device.clock.now
            self._alarm.set(now if self._poked else None if end.value == math.inf else max(end.value, now))
            self._after_round()
        else:
            self.device.clock.after(seconds, self._resume)

    def _after_round(self) -> None:
        pass


# All GPUs of a run, by name.
Peers = dict[str, Gpu]


class InOrderGpu(Gpu):
    """A GPU behind one queue. No request is let in while an earlier one waits for its model's turn."""

    def __init__(self, name: str, clock: Clock, costs: Costs, leases: Leases, peers: Peers) -> None:
        super().__init__(name, clock, costs, leases, peers)
        self._queue: deque[tuple[Engine, Job]] = deque()
        # The replica whose turn the queue is waiting for.
        self._ahead: Engine | None = None

    def submit(self, engine: Engine, job: Job) -> None:
        self._queue.append((engine, job))
        self._after_round()

    def _after_round(self) -> None:
        # A short request may be answered in the moment before its engine hears that its turn is over.
        if self._ahead and (self._has_turn(self._ahead) or not self._ahead.batch):
            self._ahead = None
        while self._queue and self._ahead is None:
            engine, job = self._queue.popleft()
            self._ahead = None if self._has_turn(engine) else engine
            engine.submit(job)

    def _has_turn(self, engine: Engine) -> bool:
        return (self.states[engine.name].target or 0) >= engine.footprint.serving
