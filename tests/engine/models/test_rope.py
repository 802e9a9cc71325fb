"""RoPE's scalings against transformers' own, and the context that each gives a model."""

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hotseat_engine.models.families import FAMILIES
from tests.engine.references import SIZES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 256,
    "short_factor": [1 + pair / 9 for pair in range(32)],
    "long_factor": [1 + pair for pair in range(32)],
}


def config_with(rope):
    return AutoConfig.for_model("qwen3", **SIZES, head_dim=64, rope_parameters={"rope_theta": 1e4} | rope)


def spec_of(config):
    return FAMILIES["qwen3"](config, "float32")


@pytest.mark.parametrize(
    "parameters",
    [
        YARN,
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 0.7},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"beta_fast": 8, "beta_slow": 2},
        YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False},
        YARN | {"truncate": False},
        YARN | {"factor": None},
        YARN | {"partial_rotary_factor": 0.25},
        YARN | {"original_max_position_embeddings": 16},
        YARN | {"original_max_position_embeddings": 2**20},
        {"type": "yarn", "factor": 2.0},
        LONGROPE,
        LONGROPE | {"factor": 3.0},
        LONGROPE | {"attention_factor": 1.4},
        LONGROPE | {"original_max_position_embeddings": 4096},
    ],
)
def test_frequencies_and_magnitude_equal_transformers(parameters):
    config = config_with(parameters)
    rope, compute = (
        spec_of(config).layers[0].mixer.rope,
        ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]],
    )
    for ours, length in ((rope.frequencies, rope.switch), (rope.long_frequencies, rope.switch + 1)):
        frequencies, magnitude = compute(config, seq_len=length)
        torch.testing.assert_close(torch.tensor(ours or rope.frequencies), frequencies, rtol=1e-5, atol=0)
        assert rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("parameters", "context"),
    [
        (YARN, 4096),
        (YARN | {"factor": 1.5}, 2048),
        ({"rope_type": "yarn", "factor": 4.0}, 8192),
        (LONGROPE, 2048),
    ],
)
def test_yarn_stretches_the_context_and_never_shortens_it(parameters, context):
    assert spec_of(config_with(parameters)).max_positions == context


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (YARN | {"factor": 0.0}, "factor of its RoPE scaling is 0"),
        (LONGROPE | {"long_factor": [1]}, "32 pairs"),
    ],
)
def test_a_scaling_that_makes_no_sense_is_named(parameters, message):
    with pytest.raises(ValueError, match=message):
        spec_of(config_with(parameters))
