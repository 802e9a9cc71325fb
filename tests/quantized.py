"""Quantizes a plain checkpoint with the compressed-tensors library, which also reads it back.

It goes through the files' tensors, so it takes any family, and needs no data.
"""

import json
import re
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.models import write_tiny_model

# The modules that releases quantize: all projections but the routers and the head.
LAYERS = r"(?!.*(vis|audio|mtp|router|per_layer)).*(_proj(_\w+)?|_linear|\.w[123])$"


def scheme(preset, **weights):
    """One of the library's presets, such as W4A16, with some of its weights' settings changed."""
    fields = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    return QuantizationScheme.model_validate(fields | {"weights": fields["weights"] | weights})


SCHEMES = {"fp8": scheme("FP8_DYNAMIC"), "int4": scheme("W4A16", group_size=32)}


def write_tiny_quantized(folder, kind="int4", **changes):
    """The Llama of `write_tiny_model`, in "fp8" or "int4"."""
    return compress(write_tiny_model(folder, **changes), folder, SCHEMES[kind])


def compress(plain, folder, schemes, *, unpacked=None):
    """Writes the quantized model to `folder`, and what the library reads back from it to `unpacked`.

    `schemes` is one scheme for `LAYERS`, or has one for each pattern of modules. The first that matches
    counts, and None leaves a module plain.
    """
    schemes = schemes if isinstance(schemes, dict) else {LAYERS: schemes}
    groups = {
        pattern: each.model_copy(
            update={"targets": [f"re:{pattern}"], "format": infer_module_format(torch.nn.Linear, each).value}
        )
        for pattern, each in schemes.items()
        if each
    }

    def convert(module, weight):
        own = groups.get(next((pattern for pattern in schemes if re.match(pattern, module)), None))
        if own and weight.dim() == 3:
            stack = [compressed_matrix(matrix, own) for matrix in weight]
            stored = {name: torch.stack([each[name] for each, _ in stack]) for name in stack[0][0]}
            return stored, torch.stack([back for _, back in stack])
        return own and compressed_matrix(weight, own)

    formats = {each.format for each in groups.values()}
    config = QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(groups.values())},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=[f"re:{pattern}" for pattern in schemes if pattern not in groups],
        quantization_status="compressed",
    )
    return rewrite(plain, folder, convert, json.loads(config.model_dump_json()), unpacked=unpacked)


def rewrite(plain, folder, convert, quantization_config, *, unpacked=None):
    """Copies a model. `convert(module, weight)` gives a matrix's stored tensors and their value, or None.

    A tensor's name follows its module's after a dot, unless it is empty or begins with an underscore.
    """
    plain = Path(plain)
    for copy in filter(None, {folder, unpacked} - {plain}):
        shutil.copytree(plain, copy, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    weight_map = {}
    for file in sorted(plain.glob("*.safetensors")):
        stored, read_back = {}, load_file(file)
        for name, weight in read_back.items():
            module = name.removesuffix(".weight")
            if weight.dim() > 1 and (converted := convert(module, weight)):
                tensors, read_back[name] = converted[0], converted[1].to(weight.dtype).contiguous()
                stored |= {module + "." * key[:1].isalpha() + key: x for key, x in tensors.items()}
            else:
                stored[name] = weight
        if unpacked:
            save_file(read_back, unpacked / file.name, {"format": "pt"})
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in stored.items()}
        save_file(copies, folder / file.name, {"format": "pt"})
        weight_map |= dict.fromkeys(stored, file.name)
    if (index := plain / "model.safetensors.index.json").exists():
        if unpacked:
            shutil.copy(index, unpacked)
        (folder / index.name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def compressed_matrix(weight, scheme):
    """The tensors that the library stores for a matrix, and the matrix that it makes of them."""
    settings, (rows, columns) = scheme.weights, weight.shape
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": settings.block_structure,
    }.get(settings.strategy, (1, settings.group_size))
    blocks = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    least, most = blocks.amin((1, 3)), blocks.amax((1, 3))
    state = {"weight": weight}
    if settings.strategy == "tensor":
        least, most = least[0], most[0]
    if settings.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(least, most, settings, state.get("weight_global_scale"))
    state |= {"weight_scale": scale.to(weight.dtype), "weight_zero_point": zero}
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        state["input_global_scale" if settings.strategy == "tensor_group" else "input_scale"] = torch.ones(1)
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
    stored = compressor.compress(state, scheme)
    if settings.strategy != "tensor_group":
        return stored, compressor.decompress(stored, scheme)["weight"]
    # The library's NVFP4 compressor takes these same steps in bfloat16.
    codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
    scales, global_scale = stored["weight_scale"].float(), stored["weight_global_scale"]
    return stored, dequantize(codes, scales, args=settings, global_scale=global_scale)
