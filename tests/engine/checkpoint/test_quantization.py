"""What a model's quantization config, its headers and --quantization give, before any weight is read."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotseat_engine.checkpoint.inspect import inspect
from hotseat_engine.config.command_line import options_of, parse
from hotseat_engine.front.prepare import prepare
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.quantized.spec import Quantization
from tests.engine.checkpoint.test_inspect import refusal
from tests.engine.references import add_mtp, save_tiny
from tests.models import write_tiny_model
from tests.quantized import SCHEMES, compress, scheme, write_tiny_quantized

Q = "model.layers.0.self_attn.q_proj"


def compressed(weights=None, **settings):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


def change_tensors(folder, changes):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "gguf"),
        ({"bits": 4, "group_size": 64}, "unnamed"),
        ("fp8", "unnamed"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq in the layout gemv"),
        ({"quant_method": "awq", "bits": 8}, "8-bit awq"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit gptq"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2-bit gptq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "layout marlin"),
        ({"quant_method": "gptq", "bits": 8, "pack_dtype": "int8"}, "packed in int8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {Q: {"quant_algo": "NVFP4_AWQ"}}},
            "NVFP4_AWQ",
        ),
        (compressed({"num_bits": 3}), "3-bit compressed-tensors"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (
            compressed(transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}),
            "transform",
        ),
    ],
)
def test_another_scheme_is_refused_by_name_with_what_to_use_instead(settings, words, tmp_path):
    found = refusal(write_tiny_model(tmp_path, quantization_config=settings))
    assert re.match(f"UnsupportedQuantization.*{words}.*Use a release in fp8", found)


@pytest.mark.parametrize(
    "settings", [{"quant_method": "gptq", "group_size": "wide"}, compressed(config_groups=[1]), compressed(7)]
)
def test_a_malformed_config_is_refused(settings, tmp_path):
    assert re.match(
        "InvalidModel.*quantization", refusal(write_tiny_model(tmp_path, quantization_config=settings))
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.weight_scale": None}, f"CorruptWeights: {Q} .*lacks its scales"),
        ({f"{Q}.weight_packed": None}, f"CorruptWeights.*lacks tensors: {Q}.weight"),
        ({f"{Q}.weight_scale": torch.ones(32, 3)}, rf"Unsupported.*{Q}.*weight_scale F32 \[32, 3\]"),
        ({f"{Q}.weight_scale": torch.ones(16, 1)}, rf"Unsupported.*{Q}.*weight_scale F32 \[16, 1\]"),
        ({f"{Q}.weight_packed": torch.ones(32, 3).int()}, rf"Unsupported.*{Q}.*I32 \[32, 3\]"),
        ({f"{Q}.weight_zero_point": torch.ones(3, 1).int()}, f"Unsupported.*{Q}.*weight_zero_point"),
        ({f"{Q}.weight_packed": None, f"{Q}.weight": torch.ones(32, 32)}, "Unsupported.*not compressed"),
        ({f"{Q}.pre_quant_scale": torch.ones(32)}, "InvalidModel.*unexpected.*pre_quant_scale"),
        ({"model.embed_tokens.weight": torch.ones(257, 32).char()}, "Unsupported.*embed_tokens.* is I8"),
    ],
)
def test_tensors_that_fit_no_layout_are_refused_by_name(changes, words, tmp_path):
    change_tensors(write_tiny_quantized(tmp_path), changes)
    assert re.match(words, refusal(tmp_path))


def test_gguf_is_refused_as_a_file_and_as_a_folder_with_or_without_a_config(tmp_path):
    file = (write_tiny_model(tmp_path) / "model.safetensors").rename(tmp_path / "model-q4_0.gguf")
    found = [refusal(file), refusal(tmp_path)]
    (tmp_path / "config.json").unlink()
    for each in (*found, refusal(tmp_path)):
        assert re.match("UnsupportedQuantization.*uses GGUF.*Use a release in fp8", each)


def test_an_asymmetric_model_without_its_zero_points_is_refused(tmp_path):
    compress(write_tiny_model(tmp_path), tmp_path, scheme("W4A16_ASYM", group_size=32))
    change_tensors(tmp_path, {f"{Q}.weight_zero_point": None})
    assert re.match(f"CorruptWeights: {Q} .*lacks its zeros", refusal(tmp_path))


def test_plain_weights_with_scales_for_kv_alone_are_served(tmp_path):
    write_tiny_model(tmp_path, quantization_config=compressed(kv_cache_scheme={"num_bits": 8}))
    change_tensors(tmp_path, {f"model.layers.0.self_attn.{letter}_scale": torch.ones(1) for letter in "qkv"})
    assert inspect(str(tmp_path), "main", "auto").spec.format == Dense()


def test_modelopts_own_file_is_enough_and_is_downloaded_too(tmp_path):
    config = json.loads((write_tiny_quantized(tmp_path, "fp8") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    assert re.match("UnsupportedQuantization.*F8_E4M3.*quantization_config", refusal(tmp_path))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert "hf_quant_config.json" in inspect(str(tmp_path), "main", "auto", quantization="modelopt").files


def test_the_flag_must_match_a_quantized_checkpoint(tmp_path):
    stated = inspect(str(write_tiny_quantized(tmp_path)), "main", "auto")
    assert inspect(str(tmp_path), "main", "auto", quantization="compressed-tensors").spec == stated.spec
    for other in ("fp8", "awq_marlin"):
        found = refusal(tmp_path, quantization=other)
        assert re.match(f"InvalidArguments.* is {other}.*already quantized with compressed-tensors", found)


def test_only_weights_that_are_quantized_as_they_load_change_the_identity(tmp_path):
    def identity(folder, *flags):
        arguments = ["serve", str(folder), "--device=cpu:64Mi", f"--state-dir={tmp_path}", *flags]
        with (tmp_path / "image").open("wb") as image:
            return prepare(options_of(parse(arguments)), [image.fileno()], print).identity

    plain, fp8 = write_tiny_model(tmp_path / "plain"), write_tiny_quantized(tmp_path / "fp8", "fp8")
    assert identity(plain) != identity(plain, "-q", "fp8")
    assert identity(fp8) == identity(fp8, "--quantization=fp8")


def test_a_prediction_layer_and_a_drafter_each_have_their_own_format(tmp_path):
    save_tiny("qwen3-next", tmp_path / "hybrid")
    add_mtp(tmp_path / "hybrid")
    compress(tmp_path / "hybrid", tmp_path / "hybrid", SCHEMES["fp8"])
    spec = inspect(str(tmp_path / "hybrid"), "main", "auto", mtp=True).spec
    assert (type(spec.format), type(spec.drafter.format)) == (Quantization, Dense)
    plain, drafter = write_tiny_model(tmp_path / "plain"), write_tiny_quantized(tmp_path / "drafter")
    spec = inspect(str(plain), "main", "auto", drafter=str(drafter)).spec
    assert (type(spec.format), type(spec.drafter.format)) == (Dense, Quantization)
