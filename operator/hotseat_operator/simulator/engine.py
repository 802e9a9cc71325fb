"""A simulated replica: it follows its grant, runs its batch, and reports what a real front would."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

from hotseat_engine.contract import (
    PROTOCOL,
    Attach,
    Footprint,
    Grant,
    Holding,
    Order,
    Patience,
    Report,
    State,
    demand_of,
)
from hotseat_operator.simulator.batch import Batch, Job, PoolingBatch, is_line
from hotseat_operator.simulator.clock import Alarm, Clock, Compute, Lane
from hotseat_operator.simulator.costs import Costs
from hotseat_operator.simulator.models import Model

# Like the real front, the engine reports a mere change of counts at most this often.
_REPORT_GAP_SECONDS = 0.25
# The real engine's default for the most tokens in a step.
_STEP_TOKENS = 4096
# As in the real engine, a long step counts this much less with each later one.
_STEP_FADE = 0.95
# An engine that has been idle for this long copies its prefix cache to host memory.
_SAVE_AFTER_SECONDS = 0.02
_REACH = attrgetter("reach")


@dataclass(frozen=True)
class Device:
    """What the engines on one simulated GPU share."""

    clock: Clock
    costs: Costs
    compute: Compute
    lane: Lane


class Engine:
    """Owns one replica's state, grant and batch.

    Requests come in through `submit`, and the arbiters' orders through `obey`. Read `_advance` next: it
    chooses between a resize, a load and a run of steps. A replica with several GPUs computes alone on them,
    and its ranks are alike, so it uses only the `device` of the first.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        footprint: Footprint,
        device: Device,
        grant: int | None,
        hear: Callable[["Engine", Report], None],
    ) -> None:
        """An engine with no `grant` is new, and has yet to load. It calls `hear` with each report."""
        self.name = name
        self.model = model
        self.footprint = footprint
        self.batch = Batch(footprint) if footprint.has_kv else PoolingBatch(footprint)
        self.loaded = grant is not None
        self.state = State.PENDING
        # Its last report.
        self.reported = Report(PROTOCOL, name, self.state)
        self._device = device
        self._clock = device.clock
        self._hear = hear
        self._token_bytes = footprint.block_bytes // footprint.block_size
        self._least = footprint.serving
        self._budget = _STEP_TOKENS

        self._ledgers: dict[str, str] = {}
        self._grants: dict[str, Grant] = {}
        # The smallest of its grants, the one that its worker fills, and the one that it is on its way to.
        self._grant = self._filled = self._filling = grant or 0
        # `_moving` is True during a load or a copy, and `_steps` counts the steps that are running.
        self._moving = False
        self._steps = 0
        self._step_seconds = 0.0
        self._serving = False
        self._woken = self._wake_seconds = 0.0
        # Since when it has lacked a turn, which means being awake with KV for its longest request.
        self._no_turn_since: float | None = 0.0
        # The longest request that the filled grant has KV for. None while that grant does not serve.
        self._longest: int | None = None
        self._save_timer = Alarm(self._clock, self._save_cache)

        # The lines that a gateway has yet to send, how many are open, and a timer for the next to be due.
        self._backlog: deque[Job] = deque()
        self._lines = 0
        self._due_timer = Alarm(self._clock, self.report)

        self._urgent: tuple[object, ...] = ()
        self._reported_at = -math.inf
        self._report_timer = Alarm(self._clock, self.report)
        if grant is not None:
            self.batch.resize(self._room(grant))
            self._fill(grant)

    def submit(self, job: Job) -> None:
        (self._backlog if is_line(job) else self.batch.waiting).append(job)
        self._send_lines()
        self._react()

    def obey(self, order: Order) -> None:
        match order:
            case Grant() if order.epoch > self._grants[order.gpu].epoch:
                self._grants[order.gpu] = order
                grant = min([each.bytes for each in self._grants.values()])
                if self._grant < self._least <= grant:
                    self._woken = self._clock.now
                self._grant, self._urgent = grant, ()
            case Attach(ledgers) if ledgers != self._ledgers:
                self._ledgers, self._urgent = ledgers, ()
                self._grants = {gpu: Grant(gpu, self.name, 0, self._grant) for gpu in ledgers}
            case Patience(step_seconds=None):
                self._budget = _STEP_TOKENS
            case Patience(step_seconds=float(limit)):
                for_prompts = max(limit - self.model.decode_step, self.model.decode_step)
                self._budget = min(math.ceil(for_prompts * self.model.prefill_rate), _STEP_TOKENS)
        self._react()

    def report(self) -> None:
        """Reports to the arbiters. What a swap depends on goes at once, and a change of counts may wait."""
        now, batch, footprint = self._clock.now, self.batch, self.footprint
        jobs, due, deferred = self._by_kind([*batch.running, *batch.waiting])
        pressing, held = jobs + due or deferred, max(self._filled, self._filling)
        longest = max(map(_REACH, pressing), default=0) if footprint.has_kv else 0
        if self._longest is not None and longest <= self._longest:
            self._no_turn_since = None
        elif self._no_turn_since is None:
            self._no_turn_since = now
        serving = self._serving and self._no_turn_since is None
        urgent = (
            self.state,
            serving,
            bool(jobs),
            bool(due),
            bool(deferred),
            self.loaded,
            max(held, self._grant),
        )
        if urgent == self._urgent and now < self._reported_at + _REPORT_GAP_SECONDS:
            self._report_timer.set(self._reported_at + _REPORT_GAP_SECONDS)
            return
        waited = 0.0
        if pressing and self._no_turn_since is not None:
            began = pressing[0].due if due and not jobs else pressing[0].arrived
            waited = now - max(began or 0.0, self._no_turn_since)
        demand = demand_of(footprint, jobs, due, deferred, load=not self.loaded, waited=waited)
        if urgent == self._urgent and replace(self.reported.demand, waited=waited) == demand:
            return
        self._urgent, self._reported_at = urgent, now
        self._report_timer.set(None)
        report = Report(
            protocol=PROTOCOL,
            incarnation=self.name,
            state=self.state,
            holdings={
                gpu: Holding(self._ledgers[gpu], grant.epoch, grant.bytes, max(grant.bytes, held))
                for gpu, grant in self._grants.items()
            },
            demand=demand,
            footprint=footprint,
            loaded=self.loaded,
            serving=serving,
            wake_seconds=self._wake_seconds,
            copy_rate=self._device.costs.copy_rate if self.loaded else 0.0,
            prefill_rate=self.model.prefill_rate if self.loaded else 0.0,
            step_seconds=self._step_seconds,
        )
        self._hear(self, report)
        self.reported = report

    def _by_kind(self, jobs: list[Job]) -> tuple[list[Job], list[Job], list[Job]]:
        """Returns the interactive requests, the lines that are due, and those that are deferred."""
        if not self._lines:
            return jobs, [], []
        now, times = self._clock.now, {job: job.due for job in jobs if job.due is not None}
        self._due_timer.set(min((time for time in times.values() if time > now), default=None))
        due = [job for job, time in times.items() if time <= now]
        return [job for job in jobs if job not in times], due, [job for job in times if times[job] > now]

    def _send_lines(self) -> None:
        """Keeps twice as many lines open as a step can take, as a gateway does."""
        while self._backlog and self._lines < 2 * self.footprint.max_num_seqs:
            self.batch.waiting.append(self._backlog.popleft())
            self._lines += 1

    def _react(self) -> None:
        """Acts on a new request or grant: at once if the engine is idle, or else after the present step."""
        if self._moving:
            pass
        elif self._steps > 1:
            compute, step = self._device.compute, self.model.decode_step
            spared = min(int(compute.left(self._stepped) / step), self._steps - 1)
            compute.shorten(spared * step, self._stepped)
            self._steps -= spared
        elif not self._steps:
            self._advance()
        self.report()

    def _advance(self) -> None:
        """Follows the grant, and then starts the next steps if it can."""
        grant, costs = self._grant, self._device.costs
        if grant != self._filled and self._filled:
            self._resize(grant)
        elif not self._filled and grant >= self._least and (self.batch or not self.loaded):
            self.state, self._moving, self._filling = State.LOADING, True, grant
            self._clock.after(costs.restart if self.loaded else costs.load, self._started)
        if not self._moving and self.state == State.AWAKE and self.batch:
            self._run()

    def _started(self) -> None:
        self._resize(self._filling)

    def _resize(self, grant: int) -> None:
        lane, footprint = self._device.lane, self.footprint
        self._filling = grant
        if grant < footprint.overhead:
            self.batch.drop()
        saved = self.batch.resize(self._room(grant))
        missing = self._weights_in(grant) - self._weights_in(self._filled)
        self._moving = missing > 0 or saved > 0
        if missing > 0:
            lane.copy_weights(missing, self._resized)
        elif saved:
            lane.copy_kv(saved * self._token_bytes, self._resized)
        else:
            self._fill(grant)

    def _resized(self) -> None:
        self._moving = False
        self._fill(self._filling)
        self._advance()
        self.report()

    def _fill(self, grant: int) -> None:
        self._filled, self.state, self.loaded = grant, self.footprint.state(grant), True
        if self.state != State.AWAKE:
            self._serving, self._longest = False, None
            return
        self._longest = self.footprint.longest_in(self.footprint.blocks(grant) - 1)
        if not self.batch:
            self._serve()

    def _run(self) -> None:
        if (work := self.batch.schedule(self._budget)) is None:
            return
        model = self.model
        seconds = work.steps * model.decode_step + work.prefill / model.prefill_rate
        self._step_seconds = max(seconds / work.steps, _STEP_FADE * self._step_seconds)
        queued = len(self.batch.waiting)

        def compute() -> None:
            self._moving, self._steps = False, work.steps
            self._device.compute.start(seconds, self._stepped)
            if self._grant != self._filled or len(self.batch.waiting) > queued:
                # A grant or a request came during the copy.
                self._react()

        if work.copied:
            self._moving = True
            self._device.lane.copy_kv(work.copied * self._token_bytes, compute)
        else:
            compute()

    def _stepped(self) -> None:
        made_token = self.batch.record(self._steps, self._clock.now)
        if self._lines:
            self._lines = sum(map(is_line, [*self.batch.running, *self.batch.waiting]))
            self._send_lines()
        faded = self._step_seconds * _STEP_FADE ** (self._steps - 1)
        self._steps, self._step_seconds = 0, max(faded, self.model.decode_step)
        if made_token or self.batch.keeps_progress:
            self._serve()
        if not self.batch:
            self._save_timer.set(self._clock.now + _SAVE_AFTER_SECONDS)
        self._advance()
        self.report()

    def _save_cache(self) -> None:
        if not self.batch and not self._moving and (tokens := self.batch.save_cache()):
            self._moving = True
            self._device.lane.copy_kv(tokens * self._token_bytes, self._resized)

    def _serve(self) -> None:
        if not self._serving:
            self._serving, self._wake_seconds = True, self._clock.now - self._woken

    def _room(self, grant: int) -> int:
        """The tokens of KV that a grant holds."""
        return max(self.footprint.blocks(grant) - 1, 0) * self.footprint.block_size

    def _weights_in(self, grant: int) -> int:
        return min(max(grant - self.footprint.overhead, 0), self.footprint.weights)
