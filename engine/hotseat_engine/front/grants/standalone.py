"""The grant source of an engine that runs alone, with no arbiter."""

import contextlib
from collections.abc import Callable, Iterator

from hotseat_engine.config.options import Options
from hotseat_engine.contract import Holding, Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.front.device import Device
from hotseat_engine.front.grants.booking_files import BookingFile, BookingFiles
from hotseat_engine.front.grants.local_grant import LocalGrant
from hotseat_engine.front.grants.sleep import SleepController, Until
from hotseat_engine.front.grants.source import DEFAULT_PATIENCE_SECONDS
from hotseat_engine.front.requests.journal import Journal
from hotseat_engine.front.state_dir import StateDir
from hotseat_engine.front.workers.state import WorkerState
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_shared.http.refusal import Refusal


class StandaloneGrants:
    """A `GrantSource` that grants itself what the other engines on its devices have left free.

    It owns the booking files from `open` on, and a `SleepController` from `start` on. Until then the
    devices are not known, and the grant is zero. Read `sleep.py` next, and then `local_grant.py`.
    """

    patience = DEFAULT_PATIENCE_SECONDS
    # It sleeps only when it is told to, and no maxWait is known.
    step_seconds = None
    # There is no ledger, so nothing is addressed to this front.
    incarnation = ""

    def __init__(
        self,
        options: Options,
        state_dir: StateDir,
        journal: Journal,
        until: Until,
        on_grant: Callable[[int], None],
    ) -> None:
        self._options = options
        self._state_dir = state_dir
        self._journal = journal
        self._until = until
        self._on_grant = on_grant
        self._files: BookingFiles | None = None
        self._controller: SleepController | None = None

    async def sleep_controller(self) -> SleepController:
        """Waits until the first load has ended, or has given up waiting for memory."""
        await self._until(lambda: self._controller is not None and self._controller.started)
        assert self._controller is not None
        return self._controller

    @property
    def grant(self) -> int:
        return self._controller.local_grant.grant if self._controller else 0

    @property
    def problem(self) -> Problem | None:
        return self._controller.shortage if self._controller else None

    @property
    def refusal(self) -> Refusal | None:
        return self._controller.refusal if self._controller else None

    def holdings(self, held: int) -> dict[str, Holding]:
        return {}

    def tolerate(self, error: Unservable) -> None:
        """The user is watching the command, so the engine exits with the reason."""
        raise error

    def awaits_cordon(self, workers: WorkerState) -> bool:
        return False

    @contextlib.contextmanager
    def open(self, devices: list[Device], largest_grant: int) -> Iterator[list[int]]:
        holder = f"model {self._options.names[0][:100]} on port {self._options.port}"
        try:
            files = [
                BookingFile(self._state_dir.path / device.label, holder, max(device.capacity, largest_grant))
                for device in sorted(devices, key=lambda device: device.label)
            ]
        except OSError as error:
            raise self._state_dir.unusable(error) from error
        with contextlib.closing(BookingFiles(files)) as self._files:
            yield self._files.descriptors

    async def start(self, supervisor: Supervisor) -> None:
        assert self._files is not None, "the source has not been opened"
        local_grant = LocalGrant(self._files, supervisor, self._on_grant)
        self._controller = SleepController(self._options, local_grant, supervisor, self._journal, self._until)
        self._on_grant(local_grant.settle())
        await self._controller.start()

    def settle(self) -> int:
        return self._controller.local_grant.settle() if self._controller else 0
