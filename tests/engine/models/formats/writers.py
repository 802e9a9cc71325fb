"""Has gptqmodel, auto-round and ModelOpt write checkpoints, and read them back as plain float32 ones.

These libraries are heavy, so `test_writers.py` installs them apart, and runs this module in a process of its
own. With `samples` as its one argument, it renews the small files that the quick tests read.
"""

import copy
import functools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine.models.formats.compare import SAMPLES
from tests.models import write_tiny_model
from tests.quantized import LAYERS, rewrite

TOKENS = torch.randint(256, (4, 64), generator=torch.Generator().manual_seed(0))


def gptqmodel_layer(weight, *, bits=4, group_size=32, sym=False, desc_act=False, layout="gptq", seed=0):
    """A matrix's tensors, from gptqmodel's quantizer and packers. `seed` stands for the calibration data."""
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    rows, columns = weight.shape
    config, size = (
        QuantizeConfig(bits=bits, sym=sym, offload_to_disk=False),
        columns if group_size < 0 else group_size,
    )
    shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(seed))
    g_idx = (shuffled if desc_act else torch.arange(columns)).int() // size
    quantizer, scales, zeros = Quantizer(config), [], []
    quantizer.configure(perchannel=True)
    linear = torch.nn.Linear(columns, rows, bias=False)
    for group in g_idx.unique():
        quantizer.find_params(weight[:, g_idx == group], weight=True)
        linear.weight.data[:, g_idx == group] = quantizer.quantize(weight[:, g_idx == group])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    layer = (AwqTorchLinear if layout == "gemm" else TorchLinear)(
        bits, group_size, sym, desc_act, columns, rows
    )
    pack = layer.pack if layout == "gemm" else layer.pack_original
    pack(linear, torch.cat(scales, 1), torch.cat(zeros, 1), g_idx)
    if layout == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    names = ("qweight", "qzeros", "scales") + ("g_idx",) * (layout != "gemm")
    stored = {name: getattr(layer, name) for name in names}
    return stored, gptqmodel_reads(stored, weight.shape, layout)


def gptqmodel_reads(stored, shape, layout):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    (rows, columns), scales = shape, stored["scales"].float()
    size = columns // len(scales)
    if layout == "gemm":
        return dequantize_gemm(stored["qweight"], stored["qzeros"], scales, 4, size).T
    bits = 32 * len(stored["qweight"]) // columns
    layer = TorchLinear(bits, size if len(scales) > 1 else -1, False, True, columns, rows)
    for name in stored.keys() & {"qweight", "qzeros", "g_idx"}:
        setattr(layer, name, stored[name].clone())
    if layout == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.post_init()
    layer.scales = scales
    return layer.dequantize_weight().T


def packed_by_gptqmodel(plain, folder, unpacked, dynamic=None, **settings):
    """Modules of a dense layer each get their own order of inputs. An expert's gate and up share one."""

    def convert(module, weight):
        own = next((each for key, each in (dynamic or {}).items() if re.match(key[2:], module)), {})
        ignored = any(key[0] == "-" and re.match(key[2:], module) for key in dynamic or {})
        if ignored or not re.match(LAYERS, module):
            return None
        seed = sum(map(ord, module.rpartition(".")[0] if ".experts." in module else module))
        return gptqmodel_layer(weight, seed=seed, **settings | own)

    config = {"bits": 4, "group_size": 32, "desc_act": False, "dynamic": dynamic} | settings
    layout = config.pop("layout", "gptq")
    named = {"quant_method": "awq", "version": layout}
    named = named if layout == "gemm" else {"quant_method": "gptq", "checkpoint_format": layout}
    rewrite(plain, folder, convert, config | named, unpacked=unpacked)


def read_back(plain, folder, unpacked, read):
    """Copies the plain model, with each quantized matrix as `read(tensors, shape)` gives it."""
    stored = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}

    def convert(module, weight):
        own = {name.rpartition(".")[2]: x for name, x in stored.items() if name.rpartition(".")[0] == module}
        return None if own.keys() <= {"weight", "bias"} else (own, read(own, weight.shape))

    with tempfile.TemporaryDirectory() as spare:
        rewrite(plain, Path(spare), convert, {}, unpacked=unpacked)
    # Some writers round the other tensors to 16 bits.
    for file in unpacked.glob("*.safetensors"):
        tensors = load_file(file)
        kept = {name for name in tensors.keys() & stored.keys() if stored[name].element_size() > 1}
        save_file(tensors | {name: stored[name].float() for name in kept}, file, {"format": "pt"})


def calibrated_by_gptqmodel(plain, folder, unpacked):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        group_size=32, desc_act=True, act_group_aware=False, sym=False, offload_to_disk=False
    )
    model = GPTQModel.load(str(plain), config)
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in TOKENS])
    model.save(str(folder))
    read_back(plain, folder, unpacked, functools.partial(gptqmodel_reads, layout="gptq"))


def by_auto_round(plain, folder, unpacked, *, export, layout, **settings):
    from auto_round import AutoRound

    model, tokenizer = AutoModelForCausalLM.from_pretrained(plain), AutoTokenizer.from_pretrained(plain)
    rounding = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, group_size=32, **settings)
    with tempfile.TemporaryDirectory() as spare:
        rounding.quantize_and_save(spare, format=export)
        shutil.copytree(next(Path(spare).rglob("config.json")).parent, folder)
    read_back(plain, folder, unpacked, functools.partial(gptqmodel_reads, layout=layout))


def by_modelopt(plain, folder, unpacked, *, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def read(stored, shape):
        codes, scale = stored["weight"], stored["weight_scale"]
        if codes.dtype == torch.uint8:
            scales = {"scale": scale, "double_scale": stored["weight_scale_2"], "block_sizes": {-1: 16}}
            return NVFP4QTensor(shape, torch.float32, codes).dequantize(torch.float32, **scales)
        if scale.dim() == 4:
            scales = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        else:
            scales = {"scale": scale.reshape(-1, 1)}
        return FP8QTensor(shape, torch.float32, codes).dequantize(torch.float32, **scales)

    model = AutoModelForCausalLM.from_pretrained(plain)
    quantization.quantize(model, copy.deepcopy(getattr(quantization, recipe)), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    AutoTokenizer.from_pretrained(plain).save_pretrained(folder)
    read_back(plain, folder, unpacked, read)


def write_samples():
    """The first attention layer of the tiny Llama in each layout, with its values as `.value`."""
    with tempfile.TemporaryDirectory() as spare:
        plain = load_file(write_tiny_model(Path(spare), head_dim=32) / "model.safetensors")
    for layout, settings in {"gptq": {"desc_act": True}, "gemm": {}}.items():
        tensors = {}
        for seed, letter in enumerate("qkvo"):
            module = f"model.layers.0.self_attn.{letter}_proj"
            weight = plain[f"{module}.weight"]
            stored, value = gptqmodel_layer(weight, group_size=16, layout=layout, seed=seed, **settings)
            tensors |= {f"{module}.{name}": x.contiguous() for name, x in (stored | {"value": value}).items()}
        save_file(tensors, SAMPLES / f"{layout}.safetensors")


if __name__ == "__main__":
    if sys.argv[1] == "samples":
        write_samples()
    else:
        for writer, plain, folder, settings in json.loads(sys.argv[1]):
            globals()[writer](Path(plain), Path(folder) / "model", Path(folder) / "unpacked", **settings)
