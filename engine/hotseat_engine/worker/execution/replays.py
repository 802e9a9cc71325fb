"""The CPU's counterpart of CUDA graphs: a decode step is recorded once for its batch size, and replayed."""

from functools import partial

import torch
from torch import Tensor

from hotseat_engine.models.decoder import Decoder
from hotseat_engine.worker.execution.inputs import Packed
from hotseat_kernels.cpu.replay import Replay, record
from hotseat_kernels.interface.kernels import Kernels

# In a step of more sequences, the arithmetic takes so long that Python's share no longer counts.
_LARGEST = 16


class DecodeReplays:
    """Owns a replay for each batch size so far, and `_data`, from which they all read their inputs.

    The first step of a size is recorded as it runs, so a start takes no longer. Replays hold through a sleep,
    since no address changes.
    """

    def __init__(self, decoder: Decoder, kernels: Kernels) -> None:
        self._decoder = decoder
        self._kernels = kernels
        self._data = torch.zeros(2**12, dtype=torch.int64)
        # By size, and by whether the step has adapters. None stands for one that could not be recorded.
        self._replays: dict[tuple[int, bool], Replay | None] = {}

    def hidden(self, packed: Packed) -> Tensor | None:
        """Returns the step's final hidden states, until the next call, or None if it has to run eagerly."""
        size = len(packed.firsts)
        kind = size, packed.adapted
        fits = size <= _LARGEST and packed.longest_query == 1 and not packed.features
        if not fits or self._replays.get(kind, True) is None:
            return None
        if len(packed.data) > len(self._data):
            # The block tables have outgrown the buffer, whose address the replays hold.
            self._data = self._data.new_zeros(2 * len(packed.data))
            self._replays.clear()
        self._data.numpy()[: len(packed.data)] = packed.data
        if replay := self._replays.get(kind):
            return replay()
        inputs = packed.inputs(self._data)
        hidden, self._replays[kind] = record(partial(self._decoder.hidden, inputs, self._kernels))
        return hidden
