"""The worker's tensor side, whatever the task: loads a model, and fits it to each grant."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec.structs import replace

from hotseat_engine.contract import OUT_OF_MEMORY, Footprint, Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import WRONG_NUMBERS, Resize, Resized, SetSleepLevel
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import Arena, OutOfMemory
from hotseat_engine.memory.image import Image
from hotseat_engine.memory.image_file import ImageFiles, Parts
from hotseat_engine.models.collectives import ALONE as NO_OTHERS
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.weights import image_parts
from hotseat_engine.worker.devices.cpu import CpuDevice, limit_threads
from hotseat_engine.worker.devices.interface import WorkerDevice
from hotseat_engine.worker.distributed.broadcast import Broadcaster
from hotseat_engine.worker.distributed.peers import ALONE, Peers
from hotseat_engine.worker.execution.device_model import DeviceModel
from hotseat_shared.sizes import format_size

Model = TypeVar("Model", bound=DeviceModel)


class BaseRunner(ABC, Generic[Model]):
    """Owns one rank's device, its loaded model, and the host memory that weights and KV wait in.

    It starts awake, inside `setup.footprint.serving`. Use it from one thread, which owns the CUDA context.
    With several ranks, each makes the same calls in the same order and gets the same answers, so rank 0's
    runner has a `broadcaster` that passes its calls on.

    A pause or a wake enters at `fill`, and goes on in `execution/device_model.py`. The steps are in its two
    subclasses: `runner.py` generates, and `pooling_runner.py` pools.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        peers: Peers = ALONE,
        parts: Parts | None = None,
        heartbeat: HeartbeatWriter | None = None,
        broadcaster: Broadcaster | None = None,
    ) -> None:
        """Loads the model and warms it up.

        A front has had the weight image written beforehand. Without one, it is made here, from `parts` or
        else from the checkpoint.
        """
        limit_threads(ranks=peers.count)
        self._peers = peers
        self._broadcaster = broadcaster
        estimate = setup.footprint
        heartbeat = heartbeat or HeartbeatWriter()
        self._files = ImageFiles(setup)
        if not self._files.whole:
            self._files.make(parts or image_parts(setup.spec, setup.weight_files, setup.drafter_files))
        self._device = open_device(setup, heartbeat)
        collectives = NO_OTHERS
        if peers.count > 1:
            heartbeat.enter(Phase.CONNECTING)
            collectives = self._device.connect(setup)
        heartbeat.enter(Phase.PINNING)
        self._image_store = self._device.store_weights(self._files)
        image = self._image_store.at(self._image_store.level)
        self._host_pool, small_pool = self._device.host_pool()
        heartbeat.enter(Phase.COPYING)
        # Measuring may leave more of a grant to the arena than the estimate does.
        largest = replace(estimate, overhead=0, activations=0).arena(
            max(setup.largest_grant, estimate.minimum)
        )
        arena = Arena(self._device.reserve(largest, estimate.chunk))
        self.model = self._model_in(arena, image, setup, collectives, heartbeat.tick)
        try:
            self.model.resize(estimate.arena(estimate.serving))
            warm_up = self._device.warm_up(setup, self.model)
        except OutOfMemory as error:
            self.close()
            raise Unservable(
                OUT_OF_MEMORY,
                f"{setup.device} lacks the {format_size(estimate.serving)} that the model needs ({error}). "
                "Check what else uses it, or lower maxModelLen or --max-num-seqs.",
                transient=True,
            ) from error
        heartbeat.enter(Phase.MEASURING)
        own = replace(warm_up.footprint, host_kv=len(self._host_pool))
        self.footprint = _for_all_ranks(peers.gather(own, Footprint))
        self.problem = peers.first(warm_up.problem or small_pool, Problem)
        self._fingerprint = warm_up.fingerprint
        self.checksum = sum(peers.gather(self.model.checksum(), int)) % 2**63
        if setup.checksum not in (None, self.checksum):
            self.close()
            raise Unservable(WRONG_NUMBERS, "the weights are not those of the worker before", transient=True)
        self._device.trim()
        self._grant = self.footprint.serving
        self._refilled = False
        self.copy_rate = 0.0

    @abstractmethod
    def _model_in(
        self,
        arena: Arena,
        image: Image,
        setup: WorkerSetup,
        collectives: Collectives,
        progress: Callable[[], None],
    ) -> Model:
        """Builds the model over an arena of which nothing is mapped yet."""

    def fill(self, grant: int) -> Resized:
        """Resizes to `grant` if it can. Returns the grant that it fills now."""
        problem, least = None, max(self.footprint.serving, self._grant)
        # If another process holds part of the grant, waking with less KV is better than not waking.
        smaller = (least + (grant - least) // 2, least) if grant > least else ()
        for target in (grant, *smaller):
            try:
                self.resize(target)
                break
            except OutOfMemory as error:
                message = f"could not fill a grant of {format_size(grant)}: {error}"
                problem = Problem(OUT_OF_MEMORY, message, transient=True)
        return Resized(self._grant, problem, self.copy_rate)

    def resize(self, grant: int) -> None:
        """Maps what `grant` pays for. Raises `OutOfMemory`, with nothing changed, if any rank lacks it."""
        if self._broadcaster:
            self._broadcaster.send(Resize(grant))
        model, before = self.model, self.model.arena.size
        self._refilled |= before < model.weights
        self._map(min(self.footprint.arena(grant), len(model.arena.memory)))
        # Verifying the weights takes a step, for which a grant that does not serve has no room.
        if self._refilled and grant >= self.footprint.serving:
            try:
                self._device.verify(model, self._fingerprint)
            except OutOfMemory as error:
                if self._peers.count > 1:
                    # The other ranks are left waiting in that step's collectives.
                    raise Unservable(OUT_OF_MEMORY, str(error), transient=True) from error
                model.resize(before)
                self._device.trim()
                raise
            self._refilled = False
        # Any grant that serves covers the activations, so only a sleep has to give them back.
        if grant < self.footprint.serving <= self._grant:
            self._device.trim()
        self._grant = grant
        # This also waits for every rank, so that no shrink is confirmed early.
        self.copy_rate = min(self._peers.gather(model.copy_rate.value, float))

    def set_sleep_level(self, level: int) -> Problem | None:
        """Moves the weight image to where this sleep level keeps it. Returns why it could not, or None."""
        if self._broadcaster:
            self._broadcaster.send(SetSleepLevel(level))
        problem = None
        if level != self._image_store.level:
            try:
                self.model.image = self._image_store.at(level)
            except Unservable as error:
                problem = error.problem
        return self._peers.first(problem, Problem)

    def close(self) -> None:
        """Frees the model, for a process that goes on without it."""
        self.model.close()
        self._device.close()
        self._files.close()

    def _map(self, size: int) -> None:
        """Resizes the arena on every rank, or raises `OutOfMemory` and leaves it as it was on all of them."""
        before, lack = self.model.arena.size, None
        try:
            self.model.resize(size)
        except OutOfMemory as error:
            lack = f"{error}, on rank {self._peers.rank}" if self._peers.count > 1 else str(error)
        if lack := self._peers.first(lack, str):
            self.model.resize(before)
            # This waits for all ranks, so that none still holds the memory when rank 0 reports the failure.
            self._peers.gather(None, None)
            raise OutOfMemory(lack)


def _for_all_ranks(footprints: list[Footprint]) -> Footprint:
    """All ranks fill a grant in the same way, so each books the most that any of them has measured.

    They also offload the same blocks, so each uses only as much of its pool as the smallest has.
    """
    return replace(
        footprints[0],
        overhead=max(footprint.overhead for footprint in footprints),
        activations=max(footprint.activations for footprint in footprints),
        resident=max(footprint.resident for footprint in footprints),
        host_kv=min(footprint.host_kv for footprint in footprints),
    )


def open_device(setup: WorkerSetup, heartbeat: HeartbeatWriter) -> WorkerDevice:
    if setup.device == "cpu":
        return CpuDevice(setup, heartbeat)
    # This is imported late, so that a worker on the CPU loads neither Triton nor the CUDA bindings.
    from hotseat_engine.worker.devices.gpu import GpuDevice

    return GpuDevice(setup, heartbeat)
