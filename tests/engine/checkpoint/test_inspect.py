"""A model that cannot be served is refused, with its cause, before any weight is read."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.errors import Unservable
from tests.engine.references import save_tiny
from tests.models import write_tiny_model

WEIGHTS = "model.safetensors"


def rewrite(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def overwrite(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


def remove(file):
    return lambda folder: (folder / file).unlink()


def refusal(folder, **options):
    with pytest.raises(Unservable) as error:
        inspect(str(folder), "main", "auto", **options)
    return f"{error.value.problem.reason}: {error.value}"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gpt2"}, "UnsupportedArchitecture.*gpt2.*Supported: llama"),
        (
            {"model_type": "granitemoehybrid", "mamba_n_heads": 8, "mamba_n_groups": 3},
            "InvalidModel.*3 Mamba groups",
        ),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "UnsupportedArchitecture.*dynamic"),
        ({"hidden_act": "gelu"}, "UnsupportedArchitecture.*gelu"),
        ({"quantization_config": {"quant_method": "gptq"}}, "UnsupportedQuantization.*gptq"),
        ({"hidden_size": "wide"}, "(?s)InvalidModel.*config.json.*hidden_size"),
        ({"vocab_size": 300}, r"InvalidModel.*embed_tokens.*\(257, 32\).*\(300, 32\)"),
        ({"num_hidden_layers": 3}, "CorruptWeights.*lacks tensors: model.layers.2"),
        ({"num_hidden_layers": 1}, "InvalidModel.*unexpected tensors: model.layers.1"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_with_its_cause(tmp_path, config, words):
    assert re.match(words, refusal(write_tiny_model(tmp_path, **config)))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (overwrite(WEIGHTS, lambda data: data[:-1]), "CorruptWeights.*model.safetensors.*cut off"),
        (overwrite(WEIGHTS, lambda data: data[:100]), "CorruptWeights.*cut off"),
        (overwrite(WEIGHTS, lambda data: b""), r"CorruptWeights.*\(0 bytes\)"),
        (
            overwrite(WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
            "CorruptWeights.*git lfs pull",
        ),
        (overwrite("config.json", lambda data: data[:-5]), "InvalidModel.*not JSON"),
        (
            rewrite(lambda tensors: tensors | {"lm_head.weight": np.zeros((257, 32), np.int8)}),
            "UnsupportedQuantization.*I8",
        ),
        (remove(WEIGHTS), "InvalidModel.*no safetensors"),
        (remove("config.json"), "InvalidModel.*no config.json"),
        (remove("tokenizer.json"), "InvalidModel.*no tokenizer"),
        (shutil.rmtree, "ModelNotFound.*does not exist"),
    ],
)
def test_a_damaged_folder_is_refused_with_its_cause(tmp_path, damage, words):
    damage(write_tiny_model(tmp_path))
    assert re.match(words, refusal(tmp_path))


def test_a_stored_head_counts_for_more_than_a_config_that_says_tied(tmp_path):
    write_tiny_model(tmp_path, tie_word_embeddings=True)
    assert not inspect(str(tmp_path), "main", "auto").spec.tied_embeddings
    rewrite(lambda tensors: {name: each for name, each in tensors.items() if "embed" not in name})(tmp_path)
    spec = inspect(str(tmp_path), "main", "auto").spec
    assert (spec.tied_embeddings, spec.naming.embedding) == (True, "lm_head.weight")


def test_end_tokens_come_from_the_generation_config_if_it_has_any(tmp_path):
    settings = write_tiny_model(tmp_path) / "generation_config.json"
    for stated, expected in (("[1, 2]", {1, 2}), ("null", {256})):
        settings.write_text(f'{{"eos_token_id": {stated}}}')
        assert inspect(str(tmp_path), "main", "auto").end_tokens == expected
    settings.write_text('{"eos_token_id": "<end>"}')
    assert re.match("InvalidModel: eos_token_id", refusal(tmp_path))


def test_shards_are_read_through_their_index_and_a_missing_one_is_named(tmp_path):
    write_tiny_model(tmp_path, shards=3)
    assert len(inspect(f"file://{tmp_path}", "main", "auto").weight_files) == 3
    (tmp_path / "model-2-of-3.safetensors").unlink()
    assert re.match("CorruptWeights.*model-2-of-3", refusal(tmp_path))


def test_a_folder_in_the_hubs_cache_layout_resolves_its_revision(tmp_path):
    write_tiny_model(tmp_path / "snapshots" / "abc123")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("abc123")
    assert inspect(str(tmp_path), "main", "auto").source.revision == "abc123"
    assert inspect(str(tmp_path), "abc123", "float16").spec.dtype == "float16"
    with pytest.raises(Unservable, match="no revision v2; it has abc123"):
        inspect(str(tmp_path), "v2", "auto")


def test_only_the_tensors_that_a_family_names_may_go_unread(tmp_path):
    save_tiny("gemma 4 with shared kv", tmp_path)
    unused = np.zeros((32, 48), np.float32)
    rewrite(lambda tensors: tensors | {"model.layers.2.self_attn.k_proj.weight": unused})(tmp_path)
    assert inspect(str(tmp_path), "main", "auto").architecture == "gemma4_text"
    rewrite(lambda tensors: tensors | {"model.vision_tower.weight": unused})(tmp_path)
    assert re.match("InvalidModel.*unexpected tensors: model.vision_tower.weight$", refusal(tmp_path))


def test_one_missing_expert_is_named(tmp_path):
    save_tiny("qwen3 moe", tmp_path)
    rewrite(lambda tensors: {name: x for name, x in tensors.items() if "experts.5.up" not in name})(tmp_path)
    assert re.match(r"CorruptWeights.*lacks tensors: model.layers.1.mlp.experts.5.up_proj", refusal(tmp_path))


@pytest.mark.parametrize("kept", [[], ["config.json"]])
@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapters_folder_is_named_as_such_with_its_base_model(tmp_path, tiny_model, kept, weights):
    for file in kept:
        shutil.copy(tiny_model / file, tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    save_file({"base_model.model.lm_head.lora_A.weight": np.zeros(1, "float32")}, tmp_path / weights)
    assert "is an adapter of org/base, not a whole model. Serve its base" in refusal(tmp_path)


def test_a_merged_model_is_served_even_if_the_adapters_config_was_left_beside_it(tmp_path):
    (write_tiny_model(tmp_path) / "adapter_config.json").write_text("{}")
    assert inspect(str(tmp_path), "main", "auto").weight_files == [WEIGHTS]


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        ("_orig_mod.{}".format, "under the prefix `_orig_mod.`"),
        ("module.{}".format, "under the prefix `module.`"),
        ("base_model.model.{}".format, "under the prefix `base_model.model.`"),
        (lambda name: name.replace(".mlp.", ".mlp._orig_mod."), "the added part `_orig_mod.`"),
        (lambda name: name.removeprefix("model."), "whose names lack `model.`"),
        (lambda name: name.replace("q_proj.", "q_proj.lora_A.default."), "has an adapter's tensors"),
    ],
)
def test_tensors_that_a_wrapper_has_renamed_are_named_as_such(tmp_path, rename, words):
    rewrite(lambda tensors: {rename(name): tensors[name] for name in tensors})(write_tiny_model(tmp_path))
    assert words in refusal(tmp_path)
