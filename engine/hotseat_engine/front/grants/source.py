"""The protocol between a replica and whatever grants it memory, and the report that answers a grant."""

from contextlib import AbstractContextManager
from typing import Protocol

from hotseat_engine.contract import PROTOCOL, Demand, Holding, Problem, Report
from hotseat_engine.errors import Unservable
from hotseat_engine.front.device import Device
from hotseat_engine.front.workers.state import WorkerState
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_shared.http.refusal import Refusal

DEFAULT_PATIENCE_SECONDS = 600.0


class GrantSource(Protocol):
    """Says how many bytes the replica may hold on each of its devices.

    A source is made with an `on_grant(grant)` callback. It calls that whenever it has changed the grant, or
    any other of its properties, on its own initiative. The call comes before control returns to the event
    loop, so that no report confirms a grant that the workers' state machine has not seen.
    """

    @property
    def grant(self) -> int: ...

    @property
    def patience(self) -> float:
        """The seconds for which a request may wait for the device."""

    @property
    def step_seconds(self) -> float | None:
        """The time within which a step should end, so that neighbours need not wait for it."""

    @property
    def problem(self) -> Problem | None:
        """Why the replica does not get its memory."""

    @property
    def refusal(self) -> Refusal | None:
        """The answer to every request, while the source wants none to be taken."""

    @property
    def incarnation(self) -> str:
        """The name under which this front takes grants."""

    def holdings(self, held: int) -> dict[str, Holding]:
        """The replica's account of each GPU's ledger, given what its workers may be holding."""

    def tolerate(self, error: Unservable) -> None:
        """Returns if a model that could not be prepared should be tried again. Raises `error` if not."""

    def awaits_cordon(self, workers: WorkerState) -> bool:
        """True if a failed replica should hold its requests, because they may soon be moved elsewhere."""

    def open(self, devices: list[Device], largest_grant: int) -> AbstractContextManager[list[int]]:
        """Gives the locks that workers must inherit. All workers run inside this context."""

    async def start(self, supervisor: Supervisor) -> None:
        """Delivers the first grant. Raises `Unservable` if the engine should exit."""

    def settle(self) -> int:
        """Catches up with a change in the workers' state, and returns the grant. It never calls back."""


def make_report(grants: GrantSource, workers: WorkerState, demand: Demand, problem: Problem | None) -> Report:
    """The report of a prepared replica. The arbiter lowers a booking to the claim in its holdings."""
    return Report(
        protocol=PROTOCOL,
        incarnation=grants.incarnation,
        state=workers.state,
        holdings=grants.holdings(workers.held),
        # A turn would be wasted on a replica that is still reading its weights.
        demand=demand if workers.prepared else Demand(),
        footprint=workers.footprint,
        loaded=workers.loaded,
        progress=workers.progress,
        problem=problem,
        serving=workers.serving,
        wake_seconds=workers.wake_seconds,
        copy_rate=workers.copy_rate,
        crashes=workers.restarts.crashes,
    )
