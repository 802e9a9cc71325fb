"""Checkpoints that compressed-tensors wrote give the logits of the weights that it reads back."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotseat_engine.errors import Unservable
from tests.engine.models.formats.compare import (
    EXPERT_CUTS,
    FEW_CUTS,
    assert_serves,
    encodings,
    logits,
    reference_logits,
)
from tests.engine.tiny import on_ranks, setup_of
from tests.quantized import LAYERS, SCHEMES, compress, scheme

LONG = pytest.mark.long
FP8, INT4 = SCHEMES["fp8"], SCHEMES["int4"]
PRESETS = {
    "fp8 by tensor": ("fp8", scheme("FP8")),
    "fp8 by channel": ("fp8", FP8),
    "fp8 in ragged blocks": ("fp8", scheme("FP8_BLOCK", block_structure=[24, 40])),
    "mxfp8": ("fp8", scheme("MXFP8A16")),
    "w8a8": ("int8", scheme("W8A8")),
    "w8a8 with zeros": ("int8", scheme("W8A8", symmetric=False, zp_dtype=None)),
    "w8a16": ("int8", scheme("W8A16", strategy="group", group_size=32)),
    "w8a16 with zeros": ("int8", scheme("W4A16_ASYM", num_bits=8, group_size=16)),
    "w4a16": ("int4", INT4),
    "w4a16 with zeros": ("int4", scheme("W4A16_ASYM", group_size=32)),
    "w4a16 by channel": ("int4", scheme("W4A16_ASYM", strategy="channel", group_size=None)),
    "nvfp4": ("fp4", scheme("NVFP4")),
    "mxfp4": ("fp4", scheme("MXFP4A16")),
}


@pytest.fixture
def compressed(plain, tmp_path):
    def write(name, schemes):
        folder = compress(plain(name), tmp_path / "model", schemes, unpacked=tmp_path / "unpacked")
        return folder, reference_logits(tmp_path / "unpacked")

    return write


@pytest.mark.parametrize(
    "cuts", [FEW_CUTS[:1], pytest.param(EXPERT_CUTS, marks=LONG)], ids=["4 ranks", "every cut"]
)
@pytest.mark.parametrize("preset", PRESETS)
def test_dense_layers_and_experts_stay_packed_and_give_the_librarys_logits(preset, cuts, compressed):
    encoding, each = PRESETS[preset]
    folder, expected = compressed("qwen3 moe", each)
    assert_serves(folder, expected, cuts)
    found = encodings(folder, ranks=4)
    assert [found.pop(name) for name in ("head", "layers.1.router")] == [[None], [None]]
    assert all(pieces == [encoding] for pieces in found.values())


@pytest.mark.parametrize(
    "name", ["qwen3-next", "granite moe", pytest.param("gemma 4 with experts and eyes", marks=LONG)]
)
def test_families_with_grouped_rows_or_stacked_experts_give_the_librarys_logits(name, compressed):
    folder, expected = compressed(name, PRESETS["w4a16 with zeros"][1])
    assert_serves(folder, expected, FEW_CUTS)
    assert encodings(folder)["layers.1.experts.down"] == ["int4"]


def test_each_module_of_a_fused_layer_keeps_its_own_scheme_and_bias(compressed):
    schemes = {".*k_proj": None, ".*(v|up)_proj": FP8, LAYERS: INT4}
    folder, expected = compressed("biases, no groups", schemes)
    assert_serves(folder, expected)
    found = encodings(folder)
    assert (found["layers.0.qkv"], found["layers.0.gate_up"]) == (["int4", None, "fp8"], ["int4", "fp8"])


@pytest.mark.parametrize(
    ("other", "encoding"),
    [(scheme("W4A16_ASYM", group_size=16), "int4"), (FP8, None), (None, None)],
    ids=["other groups", "other encoding", "ignored"],
)
def test_experts_that_differ_stay_packed_if_one_packing_holds_them_all(other, encoding, compressed):
    folder, expected = compressed("qwen3 moe", {r".*experts\.1\.up_proj": other, LAYERS: INT4})
    assert_serves(folder, expected, FEW_CUTS)
    found = encodings(folder)
    assert (found["layers.1.experts.gate_up"], found["layers.1.experts.down"]) == ([encoding], ["int4"])


def test_a_quantized_head_is_served_though_the_ranks_do_not_divide_its_rows(compressed):
    folder, expected = compressed("mistral", {"lm_head": PRESETS["w4a16 with zeros"][1]})
    assert_serves(folder, expected)
    assert encodings(folder)["head"] == ["int4"]


def test_an_experts_gate_and_up_with_different_orders_of_inputs_are_refused(plain, tmp_path):
    for file in compress(plain("qwen3 moe"), tmp_path, INT4).glob("*.safetensors"):
        tensors = {name: x.clone() for name, x in load_file(file).items()}
        for name in [name for name in tensors if re.search(r"experts.*(gate|up)_proj.weight_scale", name)]:
            tensors[name.replace("scale", "g_idx")] = (torch.arange(64).int() + ("up" in name)) % 2
        save_file(tensors, file)
    with pytest.raises(Unservable, match=r"experts.0.up_proj orders its inputs .* without desc_act"):
        on_ranks(setup_of(tmp_path), logits)
