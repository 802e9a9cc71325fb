"""A worker's loop, whatever the task: it obeys the front's messages, and between them takes steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, HeartbeatWriter
from hotseat_engine.ipc.messages import (
    Abort,
    Generate,
    LimitSteps,
    Pool,
    Resize,
    Resized,
    SetSleepLevel,
    SleepLevelSet,
    ToFront,
    ToWorker,
)
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.worker.base_runner import BaseRunner
from hotseat_engine.worker.budget import TokenBudget
from hotseat_engine.worker.devices.faults import is_out_of_memory
from hotseat_engine.worker.pacing import Pacer

AnyRunner = TypeVar("AnyRunner", bound=BaseRunner[Any])
Result = TypeVar("Result")


class BaseLoop(ABC, Generic[AnyRunner]):
    """The main loop of rank 0. It owns the socket to the front, and the limits on a step's size and time.

    A pause or a wake arrives as a `Resize` message. The steps are in its two subclasses: `loop.py` generates,
    and `pooling_loop.py` pools.
    """

    def __init__(
        self, socket: zmq.Socket[Any], setup: WorkerSetup, runner: AnyRunner, heartbeat: HeartbeatWriter
    ) -> None:
        self.runner = runner
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
        # A message that has been received, and has to wait until no step is on the device.
        self._held: ToWorker | None = None
        self._setup = setup
        self._heartbeat = heartbeat
        self._budget = TokenBudget(setup.max_batch_tokens)
        self._pacer = Pacer()

    def run(self) -> None:
        while True:
            if not self.step():
                self._rest()

    @abstractmethod
    def step(self) -> bool:
        """Takes one step to its end: schedule, run, record. Returns False if there was nothing to run."""

    @abstractmethod
    def _rest(self) -> None:
        """Tells the front that nothing runs, and returns when there may be work again."""

    @abstractmethod
    def _add(self, request: Generate | Pool) -> None:
        """Queues a request. A step may be on the device meanwhile."""

    @abstractmethod
    def _abort(self, request_id: int) -> None:
        """Drops a request, if it has not ended yet."""

    @abstractmethod
    def _resize(self, grant: int) -> Resized:
        """Fits the worker to a new grant."""

    def _take_requests(self) -> bool:
        """Queues the requests that have come, up to any other message. Returns whether one of those waits."""
        while self._held is None and self._socket.poll(0):
            message = self._decoder.decode(self._socket.recv())
            if isinstance(message, Generate | Pool):
                self._add(message)
            else:
                self._held = message
        return self._held is not None

    def _handle_messages(self) -> None:
        """Handles all that the front has sent. No step may be on the device."""
        while self._take_requests():
            message, self._held = self._held, None
            match message:
                case Abort(request_id):
                    self._abort(request_id)
                case Resize(grant):
                    self._heartbeat.beat("resizing")
                    self._send(self._resize(grant))
                case LimitSteps(seconds):
                    self._pacer.limit = seconds
                case SetSleepLevel(level):
                    self._heartbeat.beat("resizing")
                    self._send(SleepLevelSet(self.runner.set_sleep_level(level)))

    def _wait_for_message(self, *, has_requests: bool) -> None:
        # With no request, the watchdog expects no beat, so an idle worker costs nothing.
        beat = int(BEAT_SECONDS * 1000) if has_requests else None
        self._heartbeat.beat("idle")
        while not self._socket.poll(beat):
            self._heartbeat.beat("idle")

    def _attempt(self, work: Callable[[], Result]) -> Result | None:
        """Does a part of a step. Returns None if it ran out of memory, and a smaller step should be tried."""
        try:
            return work()
        except Exception as error:
            # Any other error may have poisoned the CUDA context, and other ranks are left in a collective.
            if not is_out_of_memory(error) or self._setup.ranks > 1 or self._budget.exhausted:
                raise
            return None

    def _report_pace(self) -> None:
        if pace := self._pacer.take_news():
            self._send(pace)

    def _send(self, message: ToFront) -> None:
        self._socket.send(msgspec.msgpack.encode(message))
