"""A model that generates, on a device: its KV blocks, and the way from chunks to logits."""

import mmap
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.ipc.messages import SamplingParams, StoredAdapter
from hotseat_engine.memory.arena import Arena
from hotseat_engine.memory.host import pinned_pieces
from hotseat_engine.memory.image import Image
from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.scheduler.batch import BlockCopy, ScheduledChunk
from hotseat_engine.worker.execution.block_runs import block_runs
from hotseat_engine.worker.execution.device_model import DeviceModel
from hotseat_engine.worker.execution.features import TileFeatures
from hotseat_engine.worker.execution.graphs import Graphs
from hotseat_engine.worker.execution.inputs import Packed, pack
from hotseat_engine.worker.execution.shapes import Shape


class Replays(Protocol):
    def hidden(self, packed: Packed) -> Tensor | None:
        """Returns a step's final hidden states, until the next call, or None if it has to run eagerly."""


class LoadedModel(DeviceModel):
    """A decoder, whose KV blocks lie behind its weights in the arena.

    It starts without graphs. A GPU's warm-up sets those that pass its checks, and the CPU's sets `replays`.
    From `logits`, a step goes on to `inputs.py` and `models/decoder.py`.
    """

    def __init__(
        self,
        decoder: Decoder,
        arena: Arena,
        image: Image,
        weights: int,
        synchronize: Callable[[], None],
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(decoder, arena, image, weights, synchronize, progress)
        self.decoder = decoder
        self.graphs: Graphs | None = None
        self.replays: Replays | None = None
        self.features = TileFeatures(decoder.tower, arena.memory.device) if decoder.tower else None
        self._block_bytes = decoder.plan.size
        # If the drafter needs them: the last step's hidden states, its chunks, and the first row of each.
        self._states: tuple[Tensor, list[ScheduledChunk], list[int]] | None = None

    @property
    def blocks(self) -> int:
        """The number of KV blocks that are mapped."""
        return max(self.arena.size - self.weights, 0) // self._block_bytes

    def resize(self, size: int) -> None:
        self._states = None
        super().resize(size)

    def close(self) -> None:
        self.graphs = self.replays = None
        super().close()

    def probe(self) -> Tensor:
        """Runs one decode step, through a CUDA graph if there is one, and a little of any vision tower."""
        logits = self.logits([ScheduledChunk([self.decoder.spec.vocab_size // 2], 0, [0], SamplingParams())])
        return torch.cat((logits, self.features.probe(self.kernels)), dim=1) if self.features else logits

    def use_kernels(self) -> None:
        # A slot that was never filled holds zeros, which is an adapter without targets.
        self.logits(
            [ScheduledChunk([0], 0, [0], SamplingParams(), adapter=1 if self.decoder.adapters else 0)]
        )
        if self.features:
            self.features.probe(self.kernels)

    def copy_blocks(self, copies: list[BlockCopy], host_pool: Tensor) -> None:
        """Copies KV blocks, as if in order. A block is one run of bytes, so a GPU needs no scratch space.

        It waits for the device, unless all are clones, which may therefore be queued between two steps.
        """
        size, waits = self._block_bytes, any(copy.kind != "clone" for copy in copies)
        device = self.arena.memory[self.weights : self.weights + self.blocks * size]
        ends = {"offload": (device, host_pool), "restore": (host_pool, device)}
        for copy, count in block_runs(copies):
            source, target = ends.get(copy.kind, (device, device))
            # No copy may span two of the pool's pinned ranges.
            first = (copy.target if copy.kind == "offload" else copy.source) * size
            for piece in pinned_pieces(first, first + count * size, size):
                done, length = piece.start - first, piece.stop - piece.start
                part = source.narrow(0, copy.source * size + done, length)
                target.narrow(0, copy.target * size + done, length).copy_(part, non_blocking=waits)
            self.copied[copy.kind] += count * size
        if waits:
            self._synchronize()

    def load_adapter(self, adapter: StoredAdapter, slot: int) -> None:
        """Copies this rank's part of an adapter from the front's file into a slot, counted from 1."""
        assert self.decoder.adapters is not None
        start = adapter.offset + self.decoder.spec.shard.rank * adapter.size
        # torch wants a writable buffer, but nothing writes to it.
        mapping = mmap.mmap(adapter.fd, adapter.size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start)
        target = self.decoder.adapters.weights[slot - 1].view(torch.uint8)[: adapter.size]
        target.copy_(torch.frombuffer(mapping, dtype=torch.uint8)[: len(target)])
        self.copied["adapters"] += len(target)

    @torch.inference_mode()
    def logits(
        self,
        chunks: list[ScheduledChunk],
        *,
        eager: bool = False,
        shape: Shape | None = None,
        score: Callable[[Tensor], None] | None = None,
        fed: Tensor | None = None,
    ) -> Tensor:
        """Runs one step, and returns a row for each chunk that has a `sampling`, and for each of its drafts.

        `score` is called with the hidden states for the chunks' targets, whose logits would not all fit.
        `fed` has the tokens of the first chunks, which are decodes, on the device. It replaces their own.
        The step is padded to `shape`, or without one to the cheapest graph that holds it.
        """
        self._states = None
        graphs = None if eager else self.graphs
        shape = shape or (graphs.step.shape_for(chunks) if graphs else None)
        packed = pack(chunks, self.decoder, self.blocks, shape=shape)
        if graphs and shape:
            inputs = graphs.step.load(packed, fed)
            every = graphs.replay(shape)
        else:
            inputs = packed.inputs(upload(packed.data, self.arena.memory.device), fed)
            if self.features and packed.features:
                inputs = replace(inputs, image_features=self.features.on_device(packed.features))
            replayed = self.replays.hidden(packed) if self.replays and not eager else None
            every = self.decoder.hidden(inputs, self.kernels) if replayed is None else replayed
        hidden = every.index_select(0, inputs.logit_rows)
        if (drafter := self.decoder.spec.drafter) and drafter.role != "model":
            self._states = every, chunks, packed.firsts
        if score:
            sampled = sum(1 + chunk.drafts for chunk in chunks if chunk.sampling is not None)
            score(hidden[sampled:])
            hidden = hidden[:sampled]
        if not self.decoder.adapters:
            return self.decoder.logits(hidden, self.kernels)
        adapters = [chunk.adapter for chunk in chunks if chunk.sampling for _ in range(1 + chunk.drafts)]
        return self.decoder.logits(hidden, self.kernels, adapters)

    def states(self, index: int) -> Tensor:
        """Returns the final hidden states of this chunk of the last step, [tokens, hidden]."""
        if self._states is None:
            raise ValueError("final states are kept only for a drafter, and until the next step or resize")
        every, chunks, firsts = self._states
        return every.narrow(0, firsts[index], len(chunks[index].tokens))

    @torch.inference_mode()
    def draft(self, chunks: list[ScheduledChunk], states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs one pass of the drafter. Returns logits and a hidden state for each chunk that samples.

        `states` has a row for each token, in the order of `chunks`.
        """
        assert self.decoder.drafter is not None
        packed = pack(chunks, self.decoder, self.blocks, drafter=True)
        if states is not None:
            own = zip(
                packed.firsts, torch.split(states, [len(chunk.tokens) for chunk in chunks]), strict=True
            )
            states = torch.cat([rows for _, rows in sorted(own, key=lambda pair: pair[0])])
        inputs = packed.inputs(upload(packed.data, self.arena.memory.device))
        return self.decoder.drafter(inputs, states, self.kernels)
