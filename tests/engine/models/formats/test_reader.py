"""AWQ and GPTQ, from small layers that gptqmodel packed and unpacked. `test_writers.py` has whole models."""

import json

import pytest
import torch
from safetensors.torch import load_file

from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats.quantized import method
from tests.engine.models.formats.compare import SAMPLES, assert_serves, logits, reference_logits
from tests.engine.tiny import on_ranks, setup_of
from tests.models import write_tiny_model
from tests.quantized import rewrite

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"}
CUTS = ((1, False), (2, False))


def write(folder, layout, settings, change=lambda tensors: tensors):
    sample = load_file(SAMPLES / f"{layout}.safetensors")

    def convert(module, weight):
        own = {name.rpartition(".")[2]: x for name, x in sample.items() if name.startswith(f"{module}.")}
        value = own.pop("value", None)
        return own and (change(own), value)

    plain = write_tiny_model(folder / "plain", head_dim=32)
    return rewrite(plain, folder / "model", convert, settings, unpacked=folder / "unpacked")


@pytest.mark.parametrize(("layout", "settings"), [("gptq", GPTQ), ("gemm", AWQ)])
def test_layers_give_the_librarys_weights_however_few_rows_are_read_at_once(
    layout, settings, tmp_path, monkeypatch
):
    folder = write(tmp_path, layout, settings)
    expected = reference_logits(tmp_path / "unpacked")
    assert_serves(folder, expected, CUTS)
    monkeypatch.setattr(method, "_RUN_ELEMENTS", 3 * 64)
    assert_serves(folder, expected, CUTS)


def test_an_early_gptq_model_with_its_own_config_file_and_biases_of_zero_is_served(tmp_path):
    folder = write(tmp_path, "gptq", None, lambda own: own | {"bias": torch.zeros(own["scales"].shape[1])})
    settings = json.dumps({"bits": 4, "group_size": 16, "desc_act": True}, indent=1).replace("\n", "\r\n")
    (folder / "quantize_config.json").write_text(settings, "utf-8-sig")
    assert_serves(folder, reference_logits(tmp_path / "unpacked"), CUTS)


def test_compressed_tensors_with_actorder_gives_the_weights_of_the_same_gptq_layers(tmp_path):
    """Its releases no longer write `weight_g_idx`, but its words are GPTQ's, transposed."""

    def renamed(own):
        packed = {"packed": own["qweight"], "scale": own["scales"], "zero_point": own["qzeros"] + 0x11111111}
        return {f"weight_{name}": x.T for name, x in packed.items()} | {"weight_g_idx": own["g_idx"]}

    weights = {"num_bits": 4, "group_size": 16, "symmetric": False, "actorder": "group"}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    assert_serves(write(tmp_path, "gptq", settings, renamed), reference_logits(tmp_path / "unpacked"), CUTS)


def test_g_idx_may_be_absent_only_without_desc_act(tmp_path):
    def without(own):
        return {name: x for name, x in own.items() if name != "g_idx"}

    assert setup_of(
        write(tmp_path / "in order", "gptq", GPTQ | {"desc_act": False}, without)
    ).spec.format.storages
    with pytest.raises(Unservable, match=r"q_proj .* lacks its g_idx"):
        setup_of(write(tmp_path / "shuffled", "gptq", GPTQ, without))


@pytest.mark.parametrize(
    ("settings", "g_idx", "words"),
    [
        (GPTQ | {"desc_act": False}, lambda g_idx: g_idx, "g_idx shuffles .* Set desc_act to true"),
        (GPTQ, lambda g_idx: g_idx + 7, "g_idx does not put 16 inputs in each group"),
        (GPTQ | {"group_size": 32}, lambda g_idx: g_idx, "no supported gptq layout"),
    ],
)
def test_groups_that_contradict_the_config_are_refused(settings, g_idx, words, tmp_path):
    folder = write(tmp_path, "gptq", settings, lambda own: own | {"g_idx": g_idx(own["g_idx"])})
    with pytest.raises(Unservable, match=words):
        on_ranks(setup_of(folder), logits)
