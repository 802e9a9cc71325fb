"""A simulated replica: it follows its grant, runs its batch, and reports what a real front would."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_engine.contract import PROTOCOL, Demand, Footprint, Report, State
from hotseat_operator.simulator.batch import Batch, Job
from hotseat_operator.simulator.clock import Alarm, Clock, Compute, Lane
from hotseat_operator.simulator.costs import Costs

# Like the real front, the engine reports a mere change of counts at most this often.
_REPORT_GAP_SECONDS = 0.25


@dataclass(frozen=True)
class GpuResources:
    """What the engines on one simulated GPU share."""

    clock: Clock
    costs: Costs
    compute: Compute
    lane: Lane
    # An engine calls `hear` with each report, and `confirm` with the epoch and bytes of each grant that it
    # has followed.
    hear: Callable[["Engine", Report], None]
    confirm: Callable[["Engine", int, int], None]


class Engine:
    """Owns one replica's state, grant and batch.

    Requests come in through `submit`, and grants through `obey`. Read `_advance` next: it chooses between a
    resize, a load and a run of steps.
    """

    def __init__(
        self, name: str, model: str, footprint: Footprint, device: GpuResources, grant: int | None
    ) -> None:
        """An engine with no `grant` is new, and has yet to load."""
        self.name = name
        self.model = model
        self.footprint = footprint
        self.batch = Batch(device.costs)
        self.loaded = grant is not None
        self._device = device
        self._clock = device.clock
        self._grant = self._filled = grant or 0
        self._epoch = self._confirmed = 0
        self.state = footprint.state(self._filled) if self.loaded else State.PENDING
        # `_moving` is True during a load or a copy, and `_steps` counts the steps that are running.
        self._moving = False
        self._steps = 0
        self._serving = False
        self._woken = self._wake_seconds = self._last_awake = 0.0
        self._reported: tuple[object, ...] = ()
        self._reported_tokens = 0
        self._reported_at = -math.inf
        self._report_timer = Alarm(self._clock, self.report)

    def submit(self, job: Job) -> None:
        self.batch.waiting.append(job)
        self._react()

    def obey(self, epoch: int, grant: int) -> None:
        minimum = self.footprint.minimum
        if (self._grant < minimum) != (grant < minimum):
            self._reported, self._woken = (), self._clock.now
        self._epoch, self._grant = epoch, grant
        self._react()

    def report(self) -> None:
        """Reports to the arbiter. A new state goes at once, and a mere change of demand may wait."""
        now, requests, tokens = self._clock.now, len(self.batch), self.batch.demand
        urgent = (self.state, self._serving, bool(requests), self.loaded)
        if urgent == self._reported:
            if tokens == self._reported_tokens:
                return
            if now < self._reported_at + _REPORT_GAP_SECONDS:
                self._report_timer.set(self._reported_at + _REPORT_GAP_SECONDS)
                return
        self._reported, self._reported_tokens, self._reported_at = urgent, tokens, now
        waits = requests and self.state != State.AWAKE
        waited = now - max(self.batch.waiting[0].arrived, self._last_awake) if waits else 0.0
        report = Report(
            protocol=PROTOCOL,
            incarnation=self.name,
            state=self.state,
            demand=Demand(requests, tokens, not self.loaded, waited),
            footprint=self.footprint,
            loaded=self.loaded,
            serving=self._serving,
            wake_seconds=self._wake_seconds,
            copy_rate=self._device.costs.copy_rate if self.loaded else 0.0,
        )
        self._device.hear(self, report)

    def _react(self) -> None:
        """Acts on a new request or grant: at once if the engine is idle, or else after the present step."""
        if self._steps > 1:
            step = self._device.costs.decode_step
            spared = min(int(self._device.compute.left(self._stepped) / step), self._steps - 1)
            self._device.compute.shorten(spared * step, self._stepped)
            self._steps -= spared
        elif not self._steps and not self._moving:
            self._advance()
        self.report()

    def _advance(self) -> None:
        """Follows the grant, starts the next steps if it can, and confirms the grant once it is filled."""
        device, grant = self._device, self._grant
        if grant != self._filled and self._filled:
            self._resize(grant)
        elif not self._filled and grant >= self.footprint.minimum and (self.batch or not self.loaded):
            self.state, self._moving = State.LOADING, True
            start = device.costs.restart if self.loaded else device.costs.load
            self._clock.after(start, lambda: self._resize(grant))
        if self._moving:
            return
        if self.state == State.AWAKE and self.batch:
            self._steps, prefill = self.batch.schedule()
            device.compute.start(prefill + self._steps * device.costs.decode_step, self._stepped)
        if self._confirmed != self._epoch:
            self._confirmed = self._epoch
            device.confirm(self, self._epoch, grant)

    def _resize(self, grant: int) -> None:
        footprint = self.footprint
        preempted = self.batch.resize(max(footprint.blocks(grant) - 1, 0) * footprint.block_size)
        missing = self._weights_in(grant) - self._weights_in(self._filled)
        self._moving = missing > 0 or preempted > 0
        if self._moving:
            self._device.lane.copy(max(missing, preempted), lambda: self._copied(grant))
        else:
            self._fill(grant)

    def _copied(self, grant: int) -> None:
        self._moving = False
        self._fill(grant)
        self._advance()
        self.report()

    def _fill(self, grant: int) -> None:
        if self.state == State.AWAKE:
            self._last_awake = self._clock.now
        self._filled, self.state, self.loaded = grant, self.footprint.state(grant), True
        if self.state != State.AWAKE:
            self._serving = False
        elif not self.batch:
            self._serve()

    def _stepped(self) -> None:
        self.batch.record(self._steps, self._clock.now)
        self._steps = 0
        self._serve()
        self._advance()
        self.report()

    def _serve(self) -> None:
        if not self._serving:
            self._serving, self._wake_seconds = True, self._clock.now - self._woken

    def _weights_in(self, grant: int) -> int:
        return min(max(grant - self.footprint.overhead, 0), self.footprint.weights)
