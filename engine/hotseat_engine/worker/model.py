"""A model on a device: its arena, the image that refills it, and the way from pieces to logits."""

from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.core.batch import Piece
from hotseat_engine.memory.arena import Arena
from hotseat_engine.memory.image import Image
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.worker.inputs import pack
from hotseat_kernels.twins import TWINS


class Graphs(Protocol):
    def hidden(self, pieces: list[Piece], blocks: int) -> Tensor | None:
        """The final states of a step, or None if no graph fits it."""


class Model:
    """Starts on the plain path. A GPU's warm-up sets the kernels and graphs that pass its checks."""

    def __init__(self, decoder: Decoder, arena: Arena, image: Image, weights: int) -> None:
        self.decoder = decoder
        self.arena = arena
        self.weights = weights
        self.kernels = TWINS
        self.graphs: Graphs | None = None
        self.image = image

    @property
    def blocks(self) -> int:
        """The KV blocks that are mapped."""
        block_bytes = self.decoder.block_size * self.decoder.spec.kv_bytes_per_token
        return max(self.arena.size - self.weights, 0) // block_bytes

    def resize(self, size: int) -> None:
        kept = self.arena.size
        self.arena.resize(size)
        if kept < (stop := min(size, self.weights)):
            self.image.copy(self.arena.memory, kept, stop)

    @torch.inference_mode()
    def logits(self, pieces: list[Piece], *, eager: bool = False) -> Tensor:
        """Runs one step, and returns a row for each piece that has a `sampling`."""
        hidden = None if eager or self.graphs is None else self.graphs.hidden(pieces, self.blocks)
        if hidden is None:
            packed = pack(pieces, self.decoder, self.blocks)
            inputs = packed.inputs(packed.data.to(self.arena.memory.device), self.decoder)
            hidden = self.decoder.hidden(inputs, self.kernels)
        return self.decoder.logits(hidden)
