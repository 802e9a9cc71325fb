"""The formats that transformers reads itself: fp8 in its spellings, and gpt-oss's MXFP4."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.engine.models.formats.compare import (
    EXPERT_CUTS,
    FEW_CUTS,
    assert_serves,
    encodings,
    reference_logits,
)
from tests.quantized import LAYERS, compress, compressed_matrix, rewrite, scheme


def write_fp8(plain, folder, block, scale="weight_scale_inv", activations=None, **settings):
    config = FineGrainedFP8Config(weight_block_size=block, **settings)
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(module, weight):
        if not re.match(LAYERS, module):
            return None
        codes, scales = Fp8Quantize(quantizer).convert({"weight": weight}).values()
        value = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        if weight.dim() == 3:
            return {"": codes, "_scale_inv": scales}, value
        stored = {"weight": codes, scale: scales if block else scales.reshape(())}
        return stored | ({activations: torch.tensor(0.1)} if activations else {}), value

    return rewrite(plain, folder / "model", convert, config.to_dict(), unpacked=folder / "unpacked")


def test_blocks_give_the_logits_of_transformers_reading_the_same_files(plain, tmp_path):
    folder = write_fp8(plain("qwen3 moe"), tmp_path, (32, 32))
    expected = reference_logits(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_serves(folder, expected, EXPERT_CUTS)


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ((16, 32), {"scale_fmt": "ue8m0"}),
        (None, {"scale": "weight_scale", "activations": "input_scale"}),
        pytest.param(None, {"activations": "activation_scale"}, marks=pytest.mark.long),
        pytest.param(None, {"scale": "qscale_weight", "activations": "qscale_act"}, marks=pytest.mark.long),
    ],
    ids=["powers of two", "vLLM's names", "transformers' names", "Mistral's names"],
)
def test_each_spelling_of_the_fp8_scales_is_read(block, settings, plain, tmp_path):
    folder = write_fp8(plain("qwen3 moe"), tmp_path, block, **settings)
    assert_serves(folder, reference_logits(tmp_path / "unpacked"), FEW_CUTS)
    assert encodings(folder)["layers.0.qkv"] == ["fp8"]


@pytest.mark.parametrize("transposed", [False, True], ids=["joined", "transposed"])
def test_stacked_experts_stay_in_fp8_with_the_settings_in_the_text_config(transposed, plain, tmp_path):
    folder = write_fp8(plain("qwen3-vl moe"), tmp_path, (32, 32))
    expected = reference_logits(tmp_path / "unpacked")
    for file in shutil.copytree(folder, tmp_path / "moved").glob("*.safetensors") if transposed else ():
        tensors = load_file(file).items()
        save_file(
            {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors}, folder / file.name
        )
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert_serves(folder, expected, FEW_CUTS)
    assert encodings(folder)["layers.1.experts.gate_up"] == ["fp8"]


def test_mxfp4_experts_give_the_logits_of_transformers_reading_the_same_files(plain, tmp_path):
    def convert(module, weight):
        if not module.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        # transformers packs only on a GPU. compressed-tensors' bytes are the same, under other names.
        stack = [compressed_matrix(matrix.T.contiguous(), scheme("MXFP4A16"))[0] for matrix in weight]
        blocks, scales = (
            torch.stack([each[key] for each in stack]) for key in ("weight_packed", "weight_scale")
        )
        return {"_blocks": blocks.unflatten(2, (-1, 16)), "_scales": scales}, weight

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    folder = rewrite(plain("gpt-oss"), tmp_path, convert, settings)
    # Unless it is told to unpack them, transformers may look for a kernel on the hub.
    expected = reference_logits(folder, quantization_config=Mxfp4Config(dequantize=True))
    assert_serves(folder, expected, EXPERT_CUTS)
    found = encodings(folder, ranks=4)
    assert (found["layers.0.qkv"], found["layers.0.experts.down"]) == ([None], ["fp4"])


@pytest.mark.parametrize("name", ["qwen3 moe", pytest.param("qwen3-vl moe", marks=pytest.mark.long)])
def test_quantizing_at_load_gives_the_librarys_fp8_by_channel_on_every_cut(name, plain, tmp_path):
    compress(plain(name), tmp_path / "model", scheme("FP8_DYNAMIC"), unpacked=tmp_path / "unpacked")
    assert_serves(plain(name), reference_logits(tmp_path / "unpacked"), EXPERT_CUTS, quantization="fp8")
    assert encodings(plain(name), quantization="fp8") == encodings(tmp_path / "model")
