"""The models and the steps that are measured, and the launches that they make on the `meta` device."""

from functools import cache

from msgspec.structs import replace
from transformers import AutoConfig

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.models.footprint import BLOCK_SIZE
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.hub_checkpoints.releases import RELEASES
from tests.engine.worker.shapes import meta_model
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
# Every sequence has this many tokens by the end of its step.
LENGTH = 2048


@cache
def spec_of(name):
    config = AutoConfig.for_model(**CONFIGS[name])
    return FAMILIES[config.model_type](config, "bfloat16")


def chunks_of(counts):
    """A step in which each sequence has this many new tokens. All of them lie in block 0."""
    table = [0] * (LENGTH // BLOCK_SIZE)
    return [ScheduledChunk([1] * count, LENGTH - count, table, SamplingParams()) for count in counts]


def step_launches(spec, counts, **options):
    """The launches of a whole step up to its logits, and those of each of its layers."""
    model = meta_model(spec)
    model.kernels, by_layer = TRITON, []

    def noted(layer):
        def run(*arguments):
            first = len(launches)
            layer(*arguments)
            by_layer.append(launches[first:])

        return run

    stack = model.decoder._stack
    stack._layers = [noted(layer) for layer in stack._layers]
    with counted(model.arena.memory, **options) as launches:
        model.logits(chunks_of(counts))
    return launches, by_layer


def layer_launches(spec, counts, **options):
    """For each distinct layer of the spec, its launches without those that all such layers share."""
    kinds = tuple(dict.fromkeys(spec.layers))
    _, by_layer = step_launches(replace(spec, layers=2 * kinds), counts, **options)
    return dict(zip(kinds, by_layer[len(kinds) :], strict=True))
