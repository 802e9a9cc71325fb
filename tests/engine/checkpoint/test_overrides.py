"""`--hf-overrides`, as transformers reads the config that results."""

import json
import os

import pytest

from hotseat_engine.checkpoint.overrides import overridden
from hotseat_engine.checkpoint.pretrained import config_of
from hotseat_engine.config.sizing import checkpoint_of, model_size
from hotseat_engine.errors import Unservable
from hotseat_engine.front.prepare import prepare
from tests.engine.references import LLAMA_3_ROPE, save_tiny
from tests.engine.worker.inprocess import options_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
CONFIGS = {
    "old": {"rope_theta": 500.0, "rope_scaling": None},
    "old and scaled": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "new": {"rope_parameters": PLAIN},
    "new and scaled": {"rope_parameters": LLAMA_3_ROPE},
}
each_spelling = pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
each_config = pytest.mark.parametrize("stored", CONFIGS.values(), ids=CONFIGS)


def rope_of(kind, stored, overrides):
    return config_of(overridden({"model_type": kind} | stored, overrides)).get_text_config().rope_parameters


@each_spelling
@each_config
def test_a_scaling_in_either_spelling_replaces_the_stored_one_and_keeps_theta(stored, spelling):
    assert rope_of("llama", stored, {spelling: YARN}) == PLAIN | YARN
    assert rope_of("llama", stored, {spelling: None}) == PLAIN


@each_config
def test_one_setting_of_rope_changes_alone(stored):
    before = rope_of("llama", stored, {})
    assert rope_of("llama", stored, {"rope_theta": 7.0}) == before | {"rope_theta": 7.0}
    assert rope_of("llama", stored, {"rope_scaling": {"factor": 3.0}}) == before | {"factor": 3.0}


@each_spelling
@pytest.mark.parametrize("nested", [False, True])
def test_a_multimodal_config_takes_them_in_its_text_config(spelling, nested):
    rope = PLAIN | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    stored = {
        "model_type": "qwen3_5",
        "text_config": {"rope_parameters": rope, "vocab_size": 5, "head_dim": 32},
    }
    overrides = {spelling: YARN, "vocab_size": 6}
    text = config_of(overridden(stored, {"text_config": overrides} if nested else overrides)).text_config
    assert (text.rope_parameters, text.vocab_size, text.head_dim) == (rope | YARN, 6, 32)


def test_a_setting_that_a_text_config_leaves_to_its_default_is_overridden_too():
    stored = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    config = config_of(overridden(stored, {"max_position_embeddings": 8192}))
    assert config.text_config.max_position_embeddings == 8192


@pytest.mark.parametrize("change", [YARN, {"full_attention": YARN}], ids=["flat", "by type"])
@pytest.mark.parametrize(
    "stored",
    [
        CONFIGS["old and scaled"] | {"rope_local_base_freq": 500.0},
        {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN}},
    ],
    ids=["old", "new"],
)
def test_gemma_scales_only_its_full_layers(stored, change):
    expected = {"full_attention": PLAIN | YARN, "sliding_attention": PLAIN}
    assert rope_of("gemma3_text", stored, {"rope_parameters": change}) == expected


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    save_tiny("qwen3", folder := tmp_path_factory.mktemp("qwen"))
    return folder


def test_yarn_raises_the_default_and_the_largest_length(qwen):
    def length(*flags):
        options = options_of(qwen, *flags)
        return model_size(checkpoint_of(options), options).cpu.max_model_len

    yarn = f"--hf-overrides={json.dumps({'rope_scaling': YARN})}"
    assert (length(), length(yarn), length(yarn, "--max-model-len=5000")) == (2048, 8192, 5000)
    with pytest.raises(Unservable, match="more than the 8192 tokens"):
        length(yarn, "--max-model-len=8193")
    with pytest.raises(Unservable, match=r"config\.json .* is invalid"):
        length('--hf-overrides={"rope_scaling": "yarn"}')


def test_a_request_does_not_fail_over_to_a_replica_with_other_overrides_or_other_kv(qwen):
    def identity(*flags):
        prepared = prepare(options_of(qwen, "--device=cpu:256Mi", *flags), [0], lambda _: None)
        os.close(prepared.setup.vocabulary_fd)
        return prepared.identity

    plain = identity()
    assert plain == identity("--hf-overrides={}", "--kv-cache-dtype=float32")
    assert len({plain, identity('--hf-overrides={"rope_theta": 9}'), identity("--kv-cache-dtype=fp8")}) == 3
