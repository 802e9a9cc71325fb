"""The tensor side of a worker that generates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotseat_engine.ipc.messages import Logprobs, StoredAdapter
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import Arena
from hotseat_engine.memory.image import Image
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.scheduler.batch import BlockCopy, DraftInput, ScheduledChunk, TowerLayer
from hotseat_engine.worker.base_runner import BaseRunner
from hotseat_engine.worker.distributed.broadcast import (
    CopyBlocks,
    Draft,
    DropFeatures,
    Forward,
    LoadAdapter,
    ParkTile,
    RunTower,
)
from hotseat_engine.worker.execution.features import TileFeatures
from hotseat_engine.worker.execution.model import LoadedModel
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.pipeline import PendingStep, sample_step, score_prompts
from hotseat_engine.worker.speculation.drafter import draft


class ForwardPass(NamedTuple):
    """The model's part of a step. Its logits may still be in the making on the device."""

    chunks: list[ScheduledChunk]
    logits: Tensor
    # By request, the scores of the prompt tokens that were to be scored.
    prompt_scores: dict[int, list[Logprobs]]


class Runner(BaseRunner[LoadedModel]):
    """Runs the steps of a model that generates, and moves its KV, its adapters and its image features.

    A step is `forward`, which goes on in `execution/model.py`, and then `sample`. Loading, a pause and a wake
    are in `base_runner.py`.
    """

    def _model_in(
        self,
        arena: Arena,
        image: Image,
        setup: WorkerSetup,
        collectives: Collectives,
        progress: Callable[[], None],
    ) -> LoadedModel:
        estimate = setup.footprint
        decoder = Decoder(setup.spec, arena.memory, estimate.block_size, collectives, setup.slots)
        return LoadedModel(decoder, arena, image, estimate.weights, self._device.synchronize, progress)

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        """Copies KV blocks within the device, or between it and host memory."""
        if self._broadcaster:
            self._broadcaster.send(CopyBlocks(copies))
        self.model.copy_blocks(copies, self._host_pool)

    def load_adapter(self, adapter: StoredAdapter, slot: int) -> None:
        """Copies a LoRA adapter from host memory into a slot."""
        if self._broadcaster:
            self._broadcaster.send(LoadAdapter(adapter, slot))
        self.model.load_adapter(adapter, slot)

    def run_tower(self, layer: TowerLayer) -> None:
        """Runs one layer of the vision tower to its end. The tile stays on the device until `park_tile`."""
        if self._broadcaster:
            self._broadcaster.send(RunTower(layer))
        self._features.run(layer, self.model.kernels)
        self._device.synchronize()

    def park_tile(self) -> None:
        if self._broadcaster:
            self._broadcaster.send(ParkTile())
        self._features.park()

    def drop_features(self, keys: list[bytes]) -> None:
        if self._broadcaster:
            self._broadcaster.send(DropFeatures(keys))
        self._features.drop(keys)

    def run(self, chunks: list[ScheduledChunk]) -> list[int | None]:
        """Runs one step to its end, outside the loop. Returns a token for each chunk that samples."""
        return self.sample(self.forward(chunks)).finish().tokens if chunks else []

    @torch.inference_mode()
    def forward(
        self,
        chunks: list[ScheduledChunk],
        processors: Sequence[LogitsProcessor | None] = (),
        fed: Tensor | None = None,
    ) -> ForwardPass:
        """Launches the model, which is the part of a step that every rank takes.

        `processors` is empty, or has an entry for each chunk. `fed` is as for `LoadedModel.logits`. Only its
        length counts on the other ranks, which get rank 0's tokens from device to device.
        """
        if self._broadcaster:
            self._broadcaster.send(Forward(chunks, 0 if fed is None else len(fed)))
        if fed is not None and self._peers.count > 1:
            # A broadcast would have NCCL load one more kernel, and the logits are gathered in any case.
            fed = self.model.decoder.collectives.all_gather(fed)[0]
        prompt_scores: dict[int, list[Logprobs]] = {}

        def score(hidden: Tensor) -> None:
            prompt_scores.update(score_prompts(hidden, self.model.decoder, chunks, processors))

        scoring = any(chunk.targets for chunk in chunks)
        logits = self.model.logits(chunks, score=score if scoring else None, fed=fed)
        return ForwardPass(chunks, logits, prompt_scores)

    def sample(self, forward: ForwardPass, processors: Sequence[LogitsProcessor | None] = ()) -> PendingStep:
        """Launches the sampler, which only rank 0 does. The result's `finish` gives the step's output."""
        return sample_step(
            forward.logits, forward.chunks, processors, forward.prompt_scores, self.model.kernels
        )

    def synchronize(self) -> None:
        """Waits for the device, and raises any fault that its work has met."""
        self._device.synchronize()

    @torch.inference_mode()
    def draft(self, draft_inputs: list[DraftInput]) -> list[list[int]]:
        """Runs the draft model, right after a step. Returns the draft tokens for each input."""
        if self._broadcaster:
            self._broadcaster.send(Draft(draft_inputs))
        return draft(self.model, draft_inputs)

    @property
    def _features(self) -> TileFeatures:
        assert self.model.features is not None
        return self.model.features
