"""CUDA graphs for decode steps: one for each of a few batch sizes, over buffers that never move.

A step's *width* is the number of tokens that each sequence has in it: one, plus any drafts.
"""

import bisect
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.layers.step import Inputs
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.inputs import pack, packed_size
from hotseat_kernels.interface import Kernels

# A step of more tokens keeps the GPU busy for longer than its launches take.
_LARGEST = 512


def padding(width: int) -> ScheduledChunk:
    """Returns a chunk that pads a batch. It reads and writes only block 0, which no request has."""
    return ScheduledChunk([0] * width, 0, [0], SamplingParams(), drafts=width - 1)


def graph_sizes(largest: int, width: int = 1) -> list[int]:
    largest = min(largest, _LARGEST // width)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST, 32)) if size < largest] + [
        largest
    ]


class PaddedStep:
    """Owns the fixed buffers of the graphs of one width: `_data` for their inputs, and `output`."""

    def __init__(
        self, decoder: Decoder, kernels: Kernels, largest: int, max_model_len: int, width: int = 1
    ) -> None:
        self._decoder = decoder
        self._kernels = kernels
        self.sizes, self.width = graph_sizes(largest, width), width
        largest = self.sizes[-1]
        self._data = decoder.cache.new_zeros(
            packed_size(decoder, largest, width, max_model_len), dtype=torch.int64
        )
        self.output = decoder.cache.new_zeros(largest * width, decoder.spec.hidden_size)

    def load(self, chunks: list[ScheduledChunk], size: int, blocks: int, fed: Tensor | None = None) -> Inputs:
        packed = pack(chunks + [padding(self.width)] * (size - len(chunks)), self._decoder, blocks)
        self._data[: len(packed.data)].copy_(upload(packed.data, self._data.device))
        return packed.inputs(self._data, fed)

    def compute(self, inputs: Inputs) -> None:
        """This is what a graph captures. The LM head stays outside, so a sleeping model keeps no logits."""
        # One graph serves every mix of adapters, so it has their launches even if this step needs none.
        inputs = replace(inputs, adapted=True)
        self.output[: len(inputs.tokens)].copy_(self._decoder.hidden(inputs, self._kernels))


def warm_stream(steps: list[PaddedStep], progress: Callable[[], None]) -> torch.cuda.Stream:
    """Returns a stream on which every step has run eagerly.

    Compiling, loading modules and making a stream's cuBLAS workspace cannot be captured. All that comes
    before any capture, so that a rank whose capture fails leaves no other waiting in a collective.
    """
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for step, size in _largest_first(steps):
            step.compute(step.load([], size, blocks=1))
            progress()
    torch.cuda.synchronize()
    return stream


def _largest_first(steps: list[PaddedStep]) -> list[tuple[PaddedStep, int]]:
    shapes = [(step, size) for step in steps for size in step.sizes]
    return sorted(shapes, key=lambda shape: -shape[0].width * shape[1])


class DecodeGraphs:
    """Owns a graph for each width and batch size. They hold through a sleep, since no address changes."""

    def __init__(
        self, steps: list[PaddedStep], stream: torch.cuda.Stream, progress: Callable[[], None]
    ) -> None:
        """Captures the graphs on `stream`, which `warm_stream` has made for these steps."""
        self.steps = {step.width: step for step in steps}
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        # The graphs share one memory pool, and may replay in any order, since none leaves a result in it.
        # The largest is captured first, so that the others fit in what it has freed.
        pool = torch.cuda.graph_pool_handle()
        # The stream is entered here too, because a failed capture does not restore the stream.
        with torch.cuda.stream(stream):
            for step, size in _largest_first(steps):
                inputs = step.load([], size, blocks=1)
                graph = self._graphs[step.width, size] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=stream):
                    step.compute(inputs)
                progress()
        torch.cuda.synchronize()

    def hidden(self, chunks: list[ScheduledChunk], blocks: int, fed: Tensor | None = None) -> Tensor | None:
        width = len(chunks[0].tokens)
        step = self.steps.get(width)
        alike = all(len(p.tokens) == 1 + p.drafts == width and p.sampling is not None for p in chunks)
        if step is None or not alike or len(chunks) > step.sizes[-1] or any(chunk.spans for chunk in chunks):
            return None
        size = step.sizes[bisect.bisect_left(step.sizes, len(chunks))]
        step.load(chunks, size, blocks, fed)
        self._graphs[width, size].replay()
        return step.output[: len(chunks) * width]
