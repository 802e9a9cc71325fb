"""A model that pools, on a device: the way from packed texts to their rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import Arena
from hotseat_engine.memory.image import Image
from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.layers.packed import PackedInputs
from hotseat_engine.models.pooling_model import PoolingModel
from hotseat_engine.scheduler.text_queue import TextBatch
from hotseat_engine.worker.execution.device_model import DeviceModel


class LoadedPoolingModel(DeviceModel):
    """A pooling model, whose arena holds only its weights.

    Between two steps it may hold the hidden states of one text that is cut. They move to host memory as soon
    as anything else needs the device, so neither another step nor a pause has to make room for them.
    """

    network: PoolingModel

    def __init__(
        self,
        network: PoolingModel,
        arena: Arena,
        image: Image,
        weights: int,
        synchronize: Callable[[], None],
        progress: Callable[[], None],
    ) -> None:
        super().__init__(network, arena, image, weights, synchronize, progress)
        self.layers = range(network.depth)
        self._cut_state: tuple[Tensor, ...] = ()

    @torch.inference_mode()
    def rows(self, batch: TextBatch, layers: range) -> Tensor | None:
        """Runs the texts through these layers. After the last layer, returns a float32 row for each text.

        Unless `layers` begins at 0, it goes on from the latest step that ended before the last layer.
        """
        network, kernels, device = self.network, self.kernels, self.arena.memory.device
        if layers.start:
            state, self._cut_state = tuple(tensor.to(device) for tensor in self._cut_state), ()
            inputs = _inputs(batch, device)
        else:
            self._offload()
            inputs = _inputs(batch, device)
            state = network.embed(inputs, kernels)
        for index in layers:
            state = network.layer(index, state, inputs, kernels)
        if layers.stop == network.depth:
            return network.head(state, inputs, kernels)
        self._cut_state = state
        return None

    def resize(self, size: int) -> None:
        self._offload()
        super().resize(size)

    def probe(self) -> Tensor:
        rows = self.rows(self.sample([1, 1]), self.layers)
        assert rows is not None
        return rows

    def sample(self, lengths: list[int]) -> TextBatch:
        """Makes up texts of these lengths."""
        count = sum(lengths)
        tokens = np.arange(count, dtype=np.int32) % self.network.spec.vocab_size
        return TextBatch(tokens.tobytes(), lengths, bytes(count), [0] * len(lengths))

    def rehearse(self, setup: WorkerSetup, progress: Callable[[], None]) -> None:
        """Runs the steps that need the most memory: the longest texts, and then the most."""
        longest, budget = setup.footprint.max_model_len, setup.max_batch_tokens
        texts = min(setup.footprint.max_num_seqs, budget)
        # A text that is longer than the budget runs alone.
        fewest = [min(longest, max(budget, longest) - start) for start in range(0, budget, longest)][:texts]
        share, extra = divmod(budget, texts)
        for lengths in (fewest, [min(share + (index < extra), longest) for index in range(texts)]):
            batch = self.sample(lengths)
            # Each layer is reported when the GPU has finished it, since a whole step may take minutes.
            for index in self.layers:
                self.rows(batch, range(index, index + 1))
                self._synchronize()
                progress()

    def _offload(self) -> None:
        self._cut_state = tuple(tensor.cpu() for tensor in self._cut_state)


def _inputs(batch: TextBatch, device: torch.device) -> PackedInputs:
    """Sends a step's integers to the device in one copy."""
    starts = np.cumsum([0, *batch.lengths])
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], batch.lengths)
    tokens, types = np.frombuffer(batch.tokens, np.int32), np.frombuffer(batch.types, np.uint8)
    fields = [tokens, positions, types, starts, np.array(batch.unpooled)]
    # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes, which is two integers.
    firsts = np.cumsum([0, *(len(field) + len(field) % 2 for field in fields)]).tolist()
    data = np.zeros(firsts[-1], np.int64)
    for first, field in zip(firsts, fields, strict=False):
        data[first : first + len(field)] = field
    uploaded = upload(data, device)
    views = [uploaded.narrow(0, first, len(field)) for first, field in zip(firsts, fields, strict=False)]
    return PackedInputs(views[0], views[1], views[2], views[3], views[4], longest=max(batch.lengths))
