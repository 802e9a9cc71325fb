"""What follows from each change: the fleet is told, and reconciles are queued."""

import asyncio
from typing import NamedTuple

from hotseat_engine.contract import AdapterReport, Crash, Problem, Report
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.policy.cordon import eviction

# Status follows a swap this much later, so that it is off the swap's path and a burst makes one write.
STATUS_DELAY_SECONDS = 0.5


class _Fitness(NamedTuple):
    """The part of a replica's report that its model's conditions follow."""

    loaded: bool = False
    problem: Problem | None = None
    crashes: tuple[Crash, ...] = ()
    adapters: tuple[AdapterReport, ...] | None = None

    @classmethod
    def of(cls, report: Report | None, lateness: Problem | None) -> "_Fitness":
        if report is None:
            return cls()
        return cls(report.loaded, report.problem or lateness, report.crashes, report.adapters)


class Triggers:
    """The one way in to the controllers. It owns their queues.

    A runtime calls it whenever a model, a GPU or a replica changes, and it listens to the fleet itself.
    `Controllers` works the queues off.
    """

    def __init__(self, fleet: Fleet, pool: GpuPool, admission: Admission, *, batch_writes: bool) -> None:
        """With `batch_writes`, a status follows a swap after a delay. Without it, it follows at once."""
        self.model_queue, self.gpu_queue = WorkQueue(), WorkQueue()
        # Models whose status is to follow a swap at once. It stays empty with `batch_writes`.
        self.status_queue = WorkQueue()
        self._fleet = fleet
        self._pool = pool
        self._admission = admission
        self._delay = STATUS_DELAY_SECONDS if batch_writes else 0.0
        # Each GPU and each replica's fitness as last seen, to tell what has changed.
        self._gpus: dict[str, SharedGPU] = {}
        self._fitness: dict[str, _Fitness] = {}
        self._review: asyncio.TimerHandle | None = None
        fleet.subscribe(self._fleet_changed)

    def put_model(self, model: ModelDeployment, created: str) -> list[ModelDeployment]:
        """Adds or updates a model. Returns it and the others whose terms have changed, as they are run."""
        return self._queue_models([model.key, *self._admission.put(model, created)])

    def remove_model(self, key: str) -> list[ModelDeployment]:
        """Removes a model, but not its replicas. Returns the other models whose terms have changed."""
        return self._queue_models([key, *self._admission.remove(key)])

    def review_models(self) -> None:
        """Queues every model soon, once for a burst of changes."""

        def review() -> None:
            self._review = None
            self._queue_models(list(self._admission.models))

        self._review = self._review or asyncio.get_running_loop().call_later(self._delay, review)

    def put_replica(self, replica: ReplicaRecord) -> None:
        """Adds or updates a replica that may be alive."""
        self._fleet.set_replica(replica)
        self._pool.invalidate(replica.gpus)
        self.model_queue.add(replica.model)

    def remove_replica(self, replica: ReplicaRecord) -> None:
        self._fleet.drop_replica(replica.name)
        self._pool.invalidate(replica.gpus)
        self._fitness.pop(replica.name, None)
        self.model_queue.add(replica.model)
        for gpu in replica.gpus:
            self.gpu_queue.add(gpu, self._delay)
            # A neighbour may have been waiting for its room, or for its turn to be upgraded.
            for neighbour in self._fleet.replicas_on(gpu):
                self.model_queue.add(neighbour.model, self._delay)

    def gpu_changed(self, name: str) -> bool:
        """Takes in a SharedGPU that is new, changed or gone. Returns whether it has to be reconciled."""
        before, gpu = self._gpus.pop(name, None), self._pool.gpus.get(name)
        if gpu is None:
            self._fleet.drop_gpu(name)
        else:
            self._gpus[name] = gpu
            self._fleet.set_gpu(name, gpu.status.capacity_bytes, eviction(gpu))
        if due := gpu is not None and (before is None or _besides_turns(before) != _besides_turns(gpu)):
            self.gpu_queue.add(name, self._delay)
        if before and before.fault and (gpu is None or (gpu.fault, gpu.spec) != (before.fault, before.spec)):
            # The breaker may have closed.
            for faulty in [other for other, each in self._gpus.items() if each.fault]:
                self.gpu_queue.add(faulty, self._delay)
        self.refresh_gpu(name)
        return due

    def refresh_gpu(self, name: str) -> None:
        """Queues every model, if this GPU has become usable in another way."""
        if self._pool.refresh(name):
            self.review_models()

    def _queue_models(self, keys: list[str]) -> list[ModelDeployment]:
        for key in keys:
            self.model_queue.add(key)
        return list(filter(None, map(self._admission.models.get, keys)))

    def _fleet_changed(self, gpu: str, replicas: list[str]) -> None:
        """A swap is routine news, and can wait. A replica that gets ready or has trouble is urgent."""
        self.gpu_queue.add_routine(gpu, STATUS_DELAY_SECONDS)
        if gpu in self._gpus and not self._gpus[gpu].status.conditions:
            self.gpu_queue.add(gpu, self._delay)
        for replica in filter(None, map(self._fleet.replica, replicas)):
            name, before = replica.name, self._fitness.get(replica.name, _Fitness())
            now = self._fitness[name] = _Fitness.of(
                self._fleet.report(name), self._fleet.max_wait_missed(name)
            )
            if now == before and (self._delay or now.loaded):
                self.model_queue.add_routine(replica.model, STATUS_DELAY_SECONDS)
                if not self._delay:
                    self.status_queue.add(replica.model)
            else:
                self.model_queue.add(replica.model, self._delay)
            for suspect in replica.gpus if now.crashes != before.crashes else ():
                self.gpu_queue.add(suspect, self._delay)


def _besides_turns(gpu: SharedGPU) -> object:
    status = gpu.status.model_copy(update={"holder": None, "transitions": 0, "bookings": []})
    return gpu.metadata, gpu.spec, status
