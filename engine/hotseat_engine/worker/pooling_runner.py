"""The tensor side of a worker whose model pools."""

from collections.abc import Callable

from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import Arena
from hotseat_engine.memory.image import Image
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.pooling_model import PoolingModel
from hotseat_engine.scheduler.text_queue import TextBatch
from hotseat_engine.worker.base_runner import BaseRunner
from hotseat_engine.worker.distributed.broadcast import PoolTexts
from hotseat_engine.worker.execution.pooling import LoadedPoolingModel


class PoolingRunner(BaseRunner[LoadedPoolingModel]):
    """Runs the steps of a model that embeds or reranks.

    A step enters at `run`, and goes on in `execution/pooling.py`. Loading, a pause and a wake are in
    `base_runner.py`.
    """

    def _model_in(
        self,
        arena: Arena,
        image: Image,
        setup: WorkerSetup,
        collectives: Collectives,
        progress: Callable[[], None],
    ) -> LoadedPoolingModel:
        network, weights = PoolingModel(setup.spec, arena.memory, collectives), setup.footprint.weights
        return LoadedPoolingModel(network, arena, image, weights, self._device.synchronize, progress)

    def run(self, batch: TextBatch, layers: range) -> bytes:
        """Runs one step to its end. Returns the texts' rows as float32, or nothing before the last layer."""
        if self._broadcaster:
            self._broadcaster.send(PoolTexts(batch, layers.start, layers.stop))
        rows = self.model.rows(batch, layers)
        if rows is None:
            # Nothing else waits for the device, so the step's time and its faults would show a step late.
            self._device.synchronize()
            return b""
        return rows.cpu().numpy().tobytes()
