"""Reads what a model's config files say of its quantization, and refuses the schemes that cannot be run.

Which modules are quantized, and to how many bits, is left to `storages.py`: the tensors' headers show that
more surely than the lists and patterns of a config. Only what headers cannot show is taken from here.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from hotseat_engine.errors import Unservable

Method = Literal["fp8", "compressed-tensors", "modelopt", "awq", "gptq", "mxfp4"]
# vLLM's values of --quantization, each with the methods that it reads. Some are a `quant_method` too.
METHODS: dict[str, tuple[Method, ...]] = {
    "fp8": ("fp8",),
    "compressed-tensors": ("compressed-tensors",),
    "compressed_tensors": ("compressed-tensors",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mxfp8": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "moe_wna16": ("gptq", "awq"),
    "mxfp4": ("mxfp4",),
}
INSTEAD = (
    "Use a release in fp8, int8, AWQ, GPTQ, NVFP4 or MXFP4, or the 16-bit safetensors one, "
    "which `quantization: fp8` (--quantization fp8) halves as it loads."
)
# The files in which some writers keep their settings, apart from config.json.
SIDE_FILES: dict[str, Method] = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_COMPRESSED_FORMATS = {
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
}
_MODELOPT_ALGORITHMS = {
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
}
_WHOLE_ROW = 2**31
_Settings = dict[str, Any]


@dataclass(frozen=True)
class Declared:
    method: Method
    # The rows and columns that share a scale, in some modules. Headers cannot show them if the last is short.
    blocks: tuple[tuple[int, int], ...] = ()
    # True if no module has another size, so that scales in another shape are damaged.
    only_blocks: bool = False
    # False if a `g_idx` holds nothing but the groups in their order.
    shuffled: bool = True
    # True if every matrix with several groups must have its `g_idx`.
    has_g_idx: bool = False
    # True if every matrix of integers must have its zero points.
    has_zeros: bool = False
    zeros_too_low: bool = False
    # False if all weights may be plain all the same, as when only the KV is quantized.
    has_weights: bool = True


class _Refused(Exception):
    """Its message completes "the model uses"."""


def unsupported(model: str, scheme: str) -> Unservable:
    return Unservable(
        "UnsupportedQuantization", f"model {model} uses {scheme}, which is not supported. {INSTEAD}"
    )


def declared_by(
    model: str, config: _Settings, files: frozenset[str], read: Callable[[str], _Settings]
) -> Declared | None:
    """`config` is the model's config.json, and `read` reads another of its `files`."""
    text = config.get("text_config")
    places = [config, text] if isinstance(text, dict) else [config]
    stated = (each.get(key) for each in places for key in ("quantization_config", "compression_config"))
    own: Any = next(filter(None, stated), {})
    try:
        settings = _with_side_file(own, files, read)
        if not settings:
            return None
        name = str(settings.get("quant_method") or _implied_method(settings))
        if len(methods := METHODS.get(name.lower(), ())) != 1:
            raise _Refused(f"{name:.40} quantization")
        declared = _READERS[methods[0]](settings)
    except _Refused as refused:
        raise unsupported(model, str(refused)) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise Unservable(
            "InvalidModel", f"the quantization config of model {model} is invalid: {error}"
        ) from error
    # A side file may have been left behind in the folder of a model that was unpacked.
    return declared if own else replace(declared, has_weights=False)


def _implied_method(settings: _Settings) -> str:
    """Early releases of these libraries wrote no `quant_method`."""
    if "quant_algo" in settings:
        return "modelopt"
    return "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else "unnamed"


def _with_side_file(own: Any, files: frozenset[str], read: Callable[[str], _Settings]) -> _Settings:
    if not isinstance(own, dict):
        raise _Refused("unnamed quantization")
    for file, method in SIDE_FILES.items():
        if file in files and own.get("quant_method", method) == method:
            side = read(file)
            return {"quant_method": method, **side.get("quantization", side), **own}
    return own


def _blocks(*sizes: Any) -> tuple[tuple[int, int], ...]:
    """Takes pairs of rows and columns, and sizes of groups. A group of -1 is a whole row."""
    stated = (_WHOLE_ROW if size == -1 else size for size in sizes if size)
    pairs = (size if isinstance(size, list) else (1, size) for size in stated)
    return tuple((int(rows), int(columns)) for rows, columns in pairs if min(rows, columns) > 0)


def _fp8(settings: _Settings) -> Declared:
    if "e4m3" not in (kind := str(settings.get("fmt") or "e4m3")) or kind.endswith("uz"):
        raise _Refused(f"fp8 of the kind {kind:.40}")
    blocks = _blocks(settings.get("weight_block_size"))
    return Declared("fp8", blocks, only_blocks=bool(blocks))


def _compressed_tensors(settings: _Settings) -> Declared:
    groups = [each for each in (settings.get("config_groups") or {}).values() if isinstance(each, dict)]
    for stated in (settings, *groups, settings.get("sparsity_config") or {}):
        if (kind := stated.get("format")) and kind not in _COMPRESSED_FORMATS:
            raise _Refused(f"compressed-tensors' format {kind!s:.40}")
    if any(place not in ("weight_input", "weight_output") for place in _transformed(settings)):
        raise _Refused("compressed-tensors' transforms of activations (transform_config)")
    weights = [group["weights"] for group in groups if group.get("weights")]
    for each in weights:
        if (bits := each.get("num_bits", 8)) not in (4, 8):
            raise _Refused(f"{bits}-bit compressed-tensors quantization")
        if each.get("type") == "float" and not each.get("symmetric", True):
            raise _Refused("compressed-tensors' floats with zero points")
    sizes = list(map(_compressed_size, weights))
    has_zeros = {each.get("symmetric", True) for each in weights if each.get("type") != "float"} == {False}
    return Declared(
        "compressed-tensors",
        _blocks(*sizes),
        only_blocks=bool(sizes) and all(sizes),
        has_zeros=has_zeros,
        has_weights=bool(weights),
    )


def _compressed_size(weights: _Settings) -> Any:
    """The block or the group that shares a scale. None if a whole tensor does, or the config does not say."""
    if (strategy := weights.get("strategy")) in ("tensor", "channel"):
        return -1 if strategy == "channel" else None
    size = weights.get("block_structure") or weights.get("group_size")
    # Early releases wrote a block as "128x128".
    return json.loads(f"[{size.replace('x', ',')}]") if isinstance(size, str) else size


def _transformed(settings: _Settings) -> Iterator[str]:
    """Where rotations apply. Those of weights are already in the stored ones."""
    for scheme in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        yield from (each.get("location") for each in scheme.get("apply") or ())


def _modelopt(settings: _Settings) -> Declared:
    layers = (settings.get("quantized_layers") or {}).values()
    algorithms = {str(each["quant_algo"]).upper() for each in (settings, *layers) if each.get("quant_algo")}
    if unknown := sorted(algorithms - _MODELOPT_ALGORITHMS):
        raise _Refused(f"ModelOpt's {unknown[0]:.40}")
    return Declared("modelopt", has_weights=bool(algorithms))


def _awq(settings: _Settings) -> Declared:
    for key in ("version", "format", "checkpoint_format"):
        if (version := str(settings.get(key) or "gemm").lower()) != "gemm":
            raise _Refused(f"awq in the layout {version:.40} rather than gemm")
    if settings.get("backend") == "llm-awq":
        raise _Refused("awq in the layout of llm-awq rather than gemm")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise _Refused(f"{bits}-bit awq quantization")
    blocks = _blocks(settings.get("group_size"), settings.get("q_group_size"))
    return Declared("awq", blocks, only_blocks=bool(blocks), has_zeros=bool(settings.get("zero_point", True)))


def _gptq(settings: _Settings) -> Declared:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2"):
        raise _Refused(f"gptq in the layout {layout:.40}")
    if (words := str(settings.get("pack_dtype") or "int32")).removeprefix("torch.") != "int32":
        raise _Refused(f"gptq packed in {words:.40} rather than int32")
    # `dynamic` overrides the settings for the modules that match its patterns.
    overrides = [each for each in (settings.get("dynamic") or {}).values() if each]
    for each in (settings, *overrides):
        if (bits := each.get("bits", 4)) not in (4, 8):
            raise _Refused(f"{bits}-bit gptq quantization")
    by_module = [settings, *(settings | each for each in overrides)]
    return Declared(
        "gptq",
        _blocks(*(each.get("group_size") for each in by_module)),
        only_blocks=bool(settings.get("group_size")),
        has_g_idx=all(each.get("desc_act") and not each.get("static_groups") for each in by_module),
        shuffled=bool(settings.get("desc_act", True)) or any(each.get("desc_act") for each in overrides),
        has_zeros=True,
        zeros_too_low=layout == "gptq",
    )


_READERS: dict[Method, Callable[[_Settings], Declared]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda settings: Declared("mxfp4", _blocks(32), only_blocks=True),
}
