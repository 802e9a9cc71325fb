"""CUDA graphs for short steps: one for each shape of `shapes.py`, over buffers that never move."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.footprint import GRAPH_TOKENS
from hotseat_engine.models.layers.step import Inputs
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.inputs import Packed, pack, packed_size
from hotseat_engine.worker.execution.shapes import Shape, graph_shapes
from hotseat_kernels.interface.kernels import Kernels


class PaddedStep:
    """Owns the fixed buffers that all graphs share: `_data` for their inputs, and `output`."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        max_num_seqs: int,
        max_model_len: int,
        max_tokens: int = GRAPH_TOKENS,
    ) -> None:
        self._decoder = decoder
        self._kernels = kernels
        self._width = 1 + decoder.spec.draft_tokens
        self.shapes = graph_shapes(max_num_seqs, min(max_tokens, max_num_seqs * max_model_len), self._width)
        numbers = max(packed_size(decoder, shape, max_model_len) for shape in self.shapes)
        self._data = decoder.cache.new_zeros(numbers, dtype=torch.int64)
        self.output = decoder.cache.new_zeros(self.shapes[-1].tokens, decoder.spec.hidden_size)

    def shape_for(self, chunks: list[ScheduledChunk]) -> Shape | None:
        """Returns the cheapest shape that holds the chunks, if any does. None has room for image features."""
        if self._decoder.tower and any(chunk.spans for chunk in chunks):
            return None
        step = Shape.of(chunks, self._width)
        return next((shape for shape in self.shapes if shape.holds(step, self._width)), None)

    def load(self, packed: Packed, fed: Tensor | None = None) -> Inputs:
        self._data[: len(packed.data)].copy_(upload(packed.data, self._data.device))
        return packed.inputs(self._data, fed)

    def load_padding(self, shape: Shape) -> Inputs:
        """Loads a step of nothing but padding, which needs only block 0."""
        return self.load(pack([], self._decoder, blocks=1, shape=shape))

    def compute(self, inputs: Inputs) -> None:
        """This is what a graph captures. The LM head stays outside, so a sleeping model keeps no logits."""
        # One graph serves every mix of adapters, so it has their launches even if this step needs none.
        inputs = replace(inputs, adapted=True)
        self.output[: len(inputs.tokens)].copy_(self._decoder.hidden(inputs, self._kernels))


def warm_stream(step: PaddedStep, progress: Callable[[], None]) -> torch.cuda.Stream:
    """Returns a stream on which every shape has run eagerly.

    Compiling, loading modules and making a stream's cuBLAS workspace cannot be captured. All that comes
    before any capture, so that a rank whose capture fails leaves no other waiting in a collective.
    """
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for shape in reversed(step.shapes):
            step.compute(step.load_padding(shape))
            progress()
    torch.cuda.synchronize()
    return stream


class Graphs:
    """Owns a graph for each shape of a `PaddedStep`. They hold through a sleep, since no address changes."""

    def __init__(self, step: PaddedStep, stream: torch.cuda.Stream, progress: Callable[[], None]) -> None:
        """Captures the graphs on `stream`, which `warm_stream` has made for this step."""
        self.step = step
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        # The graphs share one memory pool, and may replay in any order, since none leaves a result in it.
        # The largest is captured first, so that the others fit in what it has freed.
        pool = torch.cuda.graph_pool_handle()
        # The stream is entered here too, because a failed capture does not restore the stream.
        with torch.cuda.stream(stream):
            for shape in reversed(step.shapes):
                inputs = step.load_padding(shape)
                graph = self._graphs[shape] = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=stream):
                    step.compute(inputs)
                progress()
        torch.cuda.synchronize()

    def replay(self, shape: Shape) -> Tensor:
        """Runs the step that has been loaded, and returns a buffer with each token's final hidden state."""
        self._graphs[shape].replay()
        return self.step.output
