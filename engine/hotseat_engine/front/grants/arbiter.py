"""The grant source of an engine that an arbiter controls."""

import contextlib
import logging
import time
from collections.abc import Callable

from hotseat_engine.contract import DRAINING, Attach, Evict, Grant, Holding, Order, Patience, Trust
from hotseat_engine.errors import Unservable
from hotseat_engine.front.device import Device
from hotseat_engine.front.grants.fence import Fence
from hotseat_engine.front.grants.source import DEFAULT_PATIENCE_SECONDS
from hotseat_engine.front.workers.state import WorkerState
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_shared.http.refusal import Refusal

log = logging.getLogger(__name__)


class ArbiterGrants:
    """A `GrantSource` that obeys the arbiter's messages, which `control_port.py` passes to `obey`.

    It owns the fence, which decides which grants count, and the arbiter's other orders.
    """

    def __init__(self, model: str, gpus: int, workers_lock: int, on_grant: Callable[[int], None]) -> None:
        """`workers_lock` proves that no worker of an earlier front is alive. The workers inherit it."""
        self.fence = Fence(gpus)
        self.patience = DEFAULT_PATIENCE_SECONDS
        self.step_seconds: float | None = None
        # Waiting for a turn is normal here, and the operator reports a wait that is too long.
        self.problem = None
        # The digests of the gateways' tokens, or None until the arbiter has dialled.
        self.trusted: tuple[str, ...] | None = None
        self._model = model
        self._workers_lock = workers_lock
        self._on_grant = on_grant
        self._eviction: str | None = None

    def obey(self, order: Order) -> None:
        # `Trust` comes before any other of these orders, if the arbiter sends it at all.
        self.trusted = self.trusted or ()
        match order:
            case Trust(digests):
                self.trusted = digests
            case Attach():
                self.fence.attach(order)
            case Grant():
                self.fence.accept(order)
            case Patience(seconds, step_seconds):
                self.patience, self.step_seconds = seconds, step_seconds
            case Evict(why):
                self._eviction = why
        self._on_grant(self.grant)

    @property
    def grant(self) -> int:
        return self.fence.grant

    @property
    def refusal(self) -> Refusal | None:
        if not self._eviction:
            return None
        return Refusal(503, f"model {self._model} cannot be served here. {self._eviction}", code=DRAINING)

    @property
    def incarnation(self) -> str:
        return self.fence.incarnation

    def holdings(self, held: int) -> dict[str, Holding]:
        return self.fence.holdings(held)

    def tolerate(self, error: Unservable) -> None:
        """The engine stays up, so that it can tell the arbiter why, and its Pod does not crash in a loop."""
        log.error("%s", error)

    def awaits_cordon(self, workers: WorkerState) -> bool:
        """The operator cordons a sick GPU, and a gateway then takes the requests to another replica."""
        return workers.restarts.suspects_gpu(time.monotonic())

    def open(self, devices: list[Device], largest_grant: int) -> contextlib.nullcontext[list[int]]:
        return contextlib.nullcontext([self._workers_lock])

    async def start(self, supervisor: Supervisor) -> None:
        self._on_grant(self.grant)

    def settle(self) -> int:
        """Only the arbiter changes the grant. It learns of the workers from the next report."""
        return self.grant
