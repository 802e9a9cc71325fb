"""A weight format that the engine does not know serves any family, with no change to a family or mixer."""

import dataclasses
import functools

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.formats.dense.method import DenseExperts, DenseLinear
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_kernels.checks.trials import Trials
from tests.engine.published import CONFIGS, published
from tests.engine.references import save_tiny
from tests.engine.tiny import GREEDY, on_ranks, prompts, setup_of


class Negated(Dense, frozen=True):
    """Keeps each matrix under another name and with the opposite sign."""

    implementation = f"{__name__}:NegatedMethod"

    def weights(self, matrix, dtype):
        for weight in super().weights(matrix, dtype):
            yield dataclasses.replace(weight, name=f"{weight.name}.negated")


class NegatedMethod:
    def __init__(self, format):
        pass

    def repack(self, weight, rows):
        return -rows

    def linear(self, tensors, name, bias):
        return CheckedLinear(-tensors[f"{name}.negated"], bias)

    def experts(self, tensors, gate_up, down, top_k, activation):
        return DenseExperts(-tensors[f"{gate_up}.negated"], -tensors[f"{down}.negated"], top_k, activation)


class CheckedLinear(DenseLinear):
    def checks(self, trials):
        yield "negated product", functools.partial(trials.gate, 8, "silu")


def logits(model):
    state = list(range(3, 3 + model.decoder.plan.state_blocks))
    return model.logits([ScheduledChunk(*prompts(20), 0, [1, 2], GREEDY, state=state)])


@pytest.mark.parametrize(
    "name", ["biases, no groups", "qwen3-next", "gemma 4 with shared kv", "gemma 4 with experts and eyes"]
)
def test_another_format_gives_the_logits_of_the_dense_one(name, tmp_path):
    save_tiny(name, tmp_path)
    setup = setup_of(tmp_path, ranks=2)
    negated = replace(setup, spec=replace(setup.spec, format=Negated()))
    torch.testing.assert_close(on_ranks(negated, logits), on_ranks(setup, logits))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_matrix_but_the_embeddings_and_the_convolution_belongs_to_the_format(name):
    _, spec = published(name)
    others = {
        each.name.split(".")[-1] for each in spec.weights() if len(each.shape) > 1 and not each.repacked
    }
    assert others <= {"embedding", "layer_embedding", "taps"}


def test_a_formats_kernels_are_checked_with_the_models():
    spec = replace(published("gemma-4-E2B")[1], format=Negated())
    decoder = Decoder(spec, torch.empty(2**35, dtype=torch.uint8, device="meta"), 16)
    assert "negated product" in [name for name, _ in decoder.checks(Trials(torch.float32, "cpu"), 64)]
