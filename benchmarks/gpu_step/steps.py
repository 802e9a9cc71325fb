"""The models and the steps that are measured, and the launches that they make on the `meta` device."""

from copy import copy
from functools import cache
from itertools import count, islice
from types import SimpleNamespace
from typing import NamedTuple

import torch
from msgspec.structs import replace
from transformers import AutoConfig

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.models.block_plan import block_plan
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.models.footprint import BLOCK_SIZE
from hotseat_engine.models.layout import layout
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.model import LoadedModel
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.hub_checkpoints.releases import RELEASES
from tests.standins.counting import counted

CONFIGS = {
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    # Its sizes are transformers' defaults, as are those that the others leave out.
    "Qwen3-Next-80B-A3B": {"model_type": "qwen3_next"},
    "Granite-4.0-H-Small": RELEASES["granite-4.0-h-small"].config,
}
LENGTH = 2048


class Batch(NamedTuple):
    """Each sequence's new tokens, and its length after them. By default that is `LENGTH`."""

    counts: list[int]
    lengths: list[int] | None = None
    # The model's number of draft tokens. A sequence with no more new tokens than these and one checks drafts.
    drafts: int = 0

    def sequences(self):
        return list(zip(self.counts, self.lengths or [LENGTH] * len(self.counts), strict=True))


BATCHES = {
    "1 decode": Batch([1]),
    "64 decodes": Batch([1] * 64),
    "64 decodes and 448 of a prompt": Batch([1] * 64 + [448]),
    "a prompt of 2,048": Batch([LENGTH]),
}
# These differ from the others only in attention, so one model takes them.
ATTENTION_BATCHES = {
    "1 decode at 100,000 and 63 at 256": Batch([1] * 64, [100_000] + [256] * 63),
    "1 decode with 3 drafts at 8,192": Batch([4], [8192], drafts=3),
}


@cache
def spec_of(name):
    config = AutoConfig.for_model(**CONFIGS[name])
    return FAMILIES[config.model_type](config, "bfloat16")


def kinds_of(spec):
    return tuple(dict.fromkeys(spec.layers))


def loaded(spec, batch, device):
    """A model on Triton's kernels, all of whose memory is zeros, and chunks that have blocks of their own."""
    spec = replace(spec, draft_tokens=batch.drafts or spec.draft_tokens)
    plan, weights, free, chunks = block_plan(spec, BLOCK_SIZE), layout(spec).size, count(1), []
    for new, length in batch.sequences():
        tokens = [(1009 * len(chunks) + 7 * at) % spec.vocab_size for at in range(new)]
        blocks, state = list(islice(free, -(-length // BLOCK_SIZE))), list(islice(free, plan.state_blocks))
        drafts = new - 1 if new <= 1 + spec.draft_tokens else 0
        chunks.append(
            ScheduledChunk(tokens, length - new, blocks, SamplingParams(), drafts=drafts, state=state)
        )
    memory = torch.zeros(weights + next(free) * plan.size, dtype=torch.uint8, device=device)
    arena = SimpleNamespace(memory=memory, size=len(memory))
    model = LoadedModel(Decoder(spec, memory, BLOCK_SIZE), arena, None, weights, lambda: None)
    model.kernels = TRITON
    return model, chunks


def layer_by_layer(model, chunks, measure):
    """Gives what `measure` makes of a function that runs a layer on the step's embeddings, by layer."""
    stack, results = model.decoder._stack, []

    def measured(layer):
        return lambda stream, step: results.append(measure(lambda: layer(copy(stream), step)))

    layers, stack._layers = stack._layers, [measured(layer) for layer in stack._layers]
    model.logits(chunks)
    stack._layers = layers
    return results


def step_launches(spec, *batch, **options):
    """The launches of a step up to its logits, and those of each layer. `batch` is a `Batch`'s fields."""
    model, chunks = loaded(spec, Batch(*batch), "meta")

    def launches_of(run):
        first = len(launches)
        run()
        return launches[first:]

    with counted(model.arena.memory, **options) as launches:
        return launches, layer_by_layer(model, chunks, launches_of)


def layer_launches(spec, *batch, **options):
    """For each distinct layer of the spec, its launches without those that all such layers share."""
    kinds = kinds_of(spec)
    _, by_layer = step_launches(replace(spec, layers=2 * kinds), *batch, **options)
    return dict(zip(kinds, by_layer[len(kinds) :], strict=True))
