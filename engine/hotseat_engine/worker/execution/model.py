"""A model on a device: its arena, the image that refills it, and the way from pieces to logits."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.memory.arena import Arena, OutOfMemory
from hotseat_engine.memory.image import Image
from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.scheduler.batch import BlockCopy, ScheduledChunk
from hotseat_engine.worker.execution.copy_rate import CopyRate
from hotseat_engine.worker.execution.inputs import pack
from hotseat_kernels.reference.kernels import REFERENCE

# A wake's transfers to a GPU are this many chunks each, so it makes about 25 of them.
_RUN_CHUNKS = 4
# On the CPU, a refill reports its progress after so many bytes. No chunk is larger.
_HOST_RUN = 2**28


class Graphs(Protocol):
    def hidden(self, chunks: list[ScheduledChunk], blocks: int, fed: Tensor | None) -> Tensor | None:
        """The final states of a step, or None if no graph fits it."""


class Model:
    """Starts on the plain path. A GPU's warm-up sets the kernels and graphs that pass its checks."""

    def __init__(
        self,
        decoder: Decoder,
        arena: Arena,
        image: Image,
        weights: int,
        synchronize: Callable[[], None],
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.decoder = decoder
        self.arena = arena
        self.weights = weights
        self.kernels = REFERENCE
        self.graphs: Graphs | None = None
        self.image = image
        self.copy_rate = CopyRate(weights)
        # The bytes copied since the load: `weights`, and KV by the kind of copy.
        self.copied: Counter[str] = Counter()
        self._synchronize = synchronize
        self._progress = progress
        self._block_bytes = decoder.plan.size
        # The last step's final states, its pieces and where each begins, if the drafter goes on from those.
        self._states: tuple[Tensor, list[ScheduledChunk], list[int]] | None = None

    @property
    def blocks(self) -> int:
        """The KV blocks that are mapped."""
        return max(self.arena.size - self.weights, 0) // self._block_bytes

    def resize(self, size: int) -> None:
        kept, self._states = self.arena.size, None
        try:
            if kept < min(size, self.weights):
                self._refill(size)
            self.arena.resize(size)
        except OutOfMemory:
            self.arena.resize(kept)
            raise

    def move(self, moves: list[BlockCopy], host_pool: Tensor) -> None:
        """Copies KV blocks, in order. Each is one run of bytes, so that a GPU needs no scratch space."""
        size = self._block_bytes
        device = self.arena.memory[self.weights : self.weights + self.blocks * size].view(-1, size)
        host = host_pool.view(-1, size)
        ends = {"offload": (device, host), "restore": (host, device), "shift": (device, device)}
        for move in moves:
            source, target = ends[move.kind]
            target[move.target].copy_(source[move.source], non_blocking=True)
            self.copied[move.kind] += size
        self._synchronize()

    def checksum(self) -> int:
        return int(self.arena.memory[: self.weights].view(torch.int64).sum())

    @torch.inference_mode()
    def logits(
        self,
        chunks: list[ScheduledChunk],
        *,
        eager: bool = False,
        score: Callable[[Tensor], None] | None = None,
        fed: Tensor | None = None,
    ) -> Tensor:
        """Runs one step, and returns a row for each piece that has a `sampling`, and for each of its drafts.

        `score` is given a final state for each of the pieces' targets, whose logits would be too many.
        `fed` is on the device, and replaces the tokens of pieces that have one each.
        """
        self._states = None
        graphs = None if eager or score else self.graphs
        hidden = graphs.hidden(chunks, self.blocks, fed) if graphs else None
        if hidden is None:
            packed = pack(chunks, self.decoder, self.blocks)
            inputs = packed.inputs(upload(packed.data, self.arena.memory.device), fed)
            every, firsts = self.decoder.hidden(inputs, self.kernels), packed.firsts
            hidden = every.index_select(0, inputs.picks)
        else:
            every, firsts = hidden, list(range(0, len(hidden), len(chunks[0].tokens)))
        if (drafter := self.decoder.spec.drafter) and drafter.role != "model":
            self._states = every, chunks, firsts
        if score:
            sampled = sum(1 + chunk.drafts for chunk in chunks if chunk.sampling is not None)
            score(hidden[sampled:])
            hidden = hidden[:sampled]
        return self.decoder.logits(hidden, self.kernels)

    def states(self, index: int) -> Tensor:
        """The final state of each token of this piece of the last step, [tokens, hidden]."""
        if self._states is None:
            raise ValueError("final states are kept only for a drafter, and until the next step or resize")
        every, chunks, firsts = self._states
        return every.narrow(0, firsts[index], len(chunks[index].tokens))

    @torch.inference_mode()
    def draft(self, chunks: list[ScheduledChunk], states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One pass of the drafter: logits and a state to go on from, for each piece that has a `sampling`.

        `states` has a row for each token, in the order of `chunks`.
        """
        assert self.decoder.drafter is not None
        packed = pack(chunks, self.decoder, self.blocks, drafter=True)
        if states is not None:
            own = zip(
                packed.firsts, torch.split(states, [len(chunk.tokens) for chunk in chunks]), strict=True
            )
            states = torch.cat([rows for _, rows in sorted(own, key=lambda each: each[0])])
        inputs = packed.inputs(upload(packed.data, self.arena.memory.device))
        return self.decoder.drafter(inputs, states, self.kernels)

    def _refill(self, size: int) -> None:
        """Maps and copies the missing weights. On a GPU, one run is mapped while the last one crosses."""
        began, start, stop = time.perf_counter(), self.arena.size, min(size, self.weights)
        stride = _RUN_CHUNKS * self.arena.chunk if self.image.asynchronous else _HOST_RUN
        try:
            for offset in range(start, stop, stride):
                self.arena.resize(min(offset + stride, size))
                self.image.copy(self.arena.memory, offset, min(offset + stride, stop))
                self._progress()
        finally:
            self._synchronize()
        self.copy_rate.note(stop - start, time.perf_counter() - began)
        self.copied["weights"] += stop - start
