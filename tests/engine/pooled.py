"""Runs a pooling model's checkpoint in this process, without a worker."""

from contextlib import nullcontext
from itertools import accumulate

import torch

from hotseat_engine.models.layers.packed import PackedInputs
from hotseat_engine.models.layout import layout
from hotseat_engine.models.pooling_model import PoolingModel
from hotseat_engine.models.weights import image_parts
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.tiny import in_threads


def pooled(checkpoint, texts, types=None, unpooled=0, kernels=REFERENCE, during=None):
    """The rows for these lists of tokens, from one step. `during` is a context for that step."""
    folder = checkpoint.download(lambda done, total: None)
    files, lengths = [str(folder / file) for file in checkpoint.weight_files], list(map(len, texts))

    def joined(lists):
        return torch.tensor([number for numbers in lists for number in numbers])

    @torch.inference_mode()
    def run(rank, collectives):
        spec = checkpoint.spec.for_rank(rank)
        memory = torch.zeros(layout(spec).size, dtype=torch.uint8)
        # The model is built before its weights are there, as it is in a worker.
        model = PoolingModel(spec, memory, collectives)
        for offset, part in image_parts(spec, files):
            memory[offset : offset + len(part)] = part
        inputs = PackedInputs(
            tokens=joined(texts),
            positions=joined(map(range, lengths)),
            types=joined(types or [[0] * length for length in lengths]),
            starts=torch.tensor([0, *accumulate(lengths)]),
            unpooled=torch.full((len(texts),), unpooled),
            longest=max(lengths),
        )
        with during or nullcontext():
            state = model.embed(inputs, kernels)
            for index in range(model.depth):
                state = model.layer(index, state, inputs, kernels)
            return model.head(state, inputs, kernels)

    first, *others = in_threads(checkpoint.spec.shard.ranks, run)
    assert all(torch.equal(first, other) for other in others)
    return first
