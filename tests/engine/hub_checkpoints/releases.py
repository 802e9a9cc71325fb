"""Releases on the Hugging Face hub, with any totals that were published for them, which check the tables.

A release with experts and no totals is cut to its first layers, since it has up to 170,000 tensors.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tests.engine.hub_checkpoints import schemes, tensors
from tests.models import write_tokenizer

_BYTES = {"I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}


def size_of(headers):
    return sum(_BYTES[dtype] * math.prod(shape) for dtype, shape in headers.values())


@dataclass(frozen=True)
class Release:
    config: dict
    table: Callable
    # Any of the index's `total_size`, its number of `tensors`, and the hub's count of `parameters`.
    totals: dict
    # The scheme of each matrix whose name ends in a pattern. The first pattern that matches counts.
    quantized: dict = field(default_factory=dict)
    # The tensors in float32, and the type of all others.
    float32: str = "$^"
    dtype: str = "BF16"
    # The start of the names of the prediction layer's tensors.
    mtp: str | None = None
    # What each attention layer has for quantized KV.
    kv_scales: tuple = ()
    # The content of hf_quant_config.json.
    beside: dict | None = None

    def headers(self):
        found = {}
        for name, shape in self.table(self.config).items():
            module = name.removesuffix(".weight")
            if scheme := next(
                (each for at, each in self.quantized.items() if re.search(f"({at})$", module)), None
            ):
                found |= tensors.under(name.removesuffix("weight"), scheme(*shape))
            else:
                found[name] = ("F32" if re.search(self.float32, name) else self.dtype, shape)
            if module.endswith(".k_proj") and not (self.mtp and name.startswith(self.mtp)):
                found |= {module.removesuffix("k_proj") + scale: header for scale, header in self.kv_scales}
        return found

    def save(self, folder):
        """Its weight file has the real header, and a hole in place of the weights. Returns the headers."""
        write_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(self.config))
        if "vision_config" in self.config:
            (folder / "preprocessor_config.json").write_text("{}")
        if self.beside:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.beside))
        headers, entries, end = self.headers(), {}, 0
        for name, (dtype, shape) in headers.items():
            start, end = end, end + _BYTES[dtype] * math.prod(shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        text = json.dumps(entries).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        return headers


def _sizes(kind, vocab, hidden, inner, layers, heads, kv_heads, positions, **more):
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **({"intermediate_size": inner} if inner else {}),
        **more,
    }


def _with(config, **quantization):
    return config | {"quantization_config": quantization}


def _qwen3_5_text(kind, hidden, inner, layers, heads, kv_heads, linear_heads, **more):
    return _sizes(f"{kind}_text", 248320, hidden, inner, layers, heads, kv_heads, 262144, **more) | {
        "head_dim": 256,
        "layer_types": layers // 4 * (3 * ["linear_attention"] + ["full_attention"]),
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": linear_heads,
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10**7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }


def _qwen3_5(text, depth=27, wide=1152, inner=4304):
    kind = text["model_type"].removesuffix("_text")
    # The tower's `model_type` is the whole model's, although transformers now has one of its own for it.
    tower = {"model_type": kind, "depth": depth, "hidden_size": wide, "intermediate_size": inner}
    tied = text["tie_word_embeddings"]
    return {"model_type": kind, "text_config": text, "vision_config": tower, "tie_word_embeddings": tied}


def _qwen3_vl(kind, text, depth, wide, inner, deepstack):
    tower = {
        "depth": depth,
        "hidden_size": wide,
        "intermediate_size": inner,
        "deepstack_visual_indexes": deepstack,
    }
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = text | {"model_type": f"{kind}_text", "rope_scaling": rope, "rope_theta": 5000000}
    tied = text["tie_word_embeddings"]
    return {
        "model_type": kind,
        "text_config": text,
        "vision_config": tower | {"model_type": kind},
        "tie_word_embeddings": tied,
    }


def _gemma4(kind, hidden, layers, heads, kv_heads, global_kv_heads, tower):
    text = _sizes(
        f"{kind}_text", 262144, hidden, 4 * hidden, layers, heads, kv_heads, 262144, tie_word_embeddings=True
    )
    text |= {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": global_kv_heads,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    }
    return {"model_type": kind, "text_config": text, "vision_config": tower, "tie_word_embeddings": True}


def _gpt_oss(layers, experts):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    config = _sizes("gpt_oss", 201088, 2880, 2880, layers, 64, 8, 131072, head_dim=64, sliding_window=128)
    config |= {"num_local_experts": experts, "rope_scaling": rope, "rope_theta": 150000, "swiglu_limit": 7.0}
    # The releases do not state their type.
    del config["torch_dtype"]
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _with(config, quant_method="mxfp4", modules_to_not_convert=plain)


def _glm(hidden, inner, layers, positions, **more):
    config = _sizes("glm4_moe", 151552, hidden, inner, layers, 96, 8, positions, head_dim=128, **more)
    return config | {"attention_bias": True, "num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5}


def _group(targets, bits, kind, activations=None, **weights):
    numbers = {"num_bits": bits, "type": kind, "dynamic": False}
    return {
        "targets": targets,
        "weights": numbers | weights,
        "input_activations": None if activations is None else numbers | activations,
    }


def _modelopt(config, ignore):
    groups = {"group_0": _group(["Linear"], 4, "float", {"group_size": 16}, group_size=16)}
    kv = {"dynamic": False, "num_bits": 8, "type": "float"}
    return _with(
        config,
        quant_method="modelopt",
        quant_algo="NVFP4",
        config_groups=groups,
        ignore=ignore,
        kv_cache_scheme=kv,
    )


def _modelopt_mixed(config, table, algorithms):
    """It names each quantized module."""
    modules = [name.removesuffix(".weight") for name in table(config)]
    named = {how: [name for name in modules if re.search(f"({at})$", name)] for at, how in algorithms.items()}
    fp8, fp4 = named.values()
    groups = {"group_0": _group(fp8, 8, "float", {}), "group_1": _group(fp4, 4, "float", group_size=16)}
    layers = {name: {"quant_algo": how} for how, names in named.items() for name in names}
    fields = {
        "quant_algo": "MIXED_PRECISION",
        "config_groups": groups,
        "quantized_layers": layers,
        "ignore": [],
    }
    return _with(config, quant_method="modelopt", **fields)


def _compressed(config, format, ignore, *groups, **more):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    fields = {"format": format, "config_groups": named, "ignore": ignore, "quantization_status": "compressed"}
    return _with(config, quant_method="compressed-tensors", **fields, **more)


_MOE = {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_QWEN_A3B = _qwen3_5_text("qwen3_5_moe", 2048, None, 40, 16, 2, 32, num_experts=256, **_MOE)
_QWEN_35B = _qwen3_5(_QWEN_A3B)
_QWEN_27B = _qwen3_5(_qwen3_5_text("qwen3_5", 5120, 17408, 64, 24, 4, 48, output_gate_type="swish"))
_QWEN_SMALL = _qwen3_5_text("qwen3_5", 1024, 3584, 24, 8, 2, 16, tie_word_embeddings=True)
_QWEN3_4B = _sizes("qwen3", 151936, 2560, 9728, 36, 32, 8, 40960, head_dim=128, tie_word_embeddings=True)
_QWEN3_32B = _sizes("qwen3", 151936, 5120, 25600, 64, 64, 8, 40960, head_dim=128)
_QWEN3_A3B = _sizes("qwen3_moe", 151936, 2048, 6144, 4, 32, 4, 40960, head_dim=128, norm_topk_prob=True)
_QWEN3_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": _sizes(
        "gemma3_text", 262208, 2560, 10240, 34, 8, 4, 131072, head_dim=256, tie_word_embeddings=True
    ),
    "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
}
_GEMMA_4_TOWER = _SIGLIP | {
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA_4_EMBEDDER = {
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "model_patch_size": 48,
    "num_soft_tokens": 280,
}
_GLM_AIR = _glm(4096, 10944, 46, 131072, first_k_dense_replace=1, use_qk_norm=False)
_GLM_AIR |= {"n_routed_experts": 128, "moe_intermediate_size": 1408}
_GLM_4_7 = _glm(5120, 12288, 5, 202752, first_k_dense_replace=3, use_qk_norm=True, routed_scaling_factor=2.5)
_GLM_4_7 |= {"n_routed_experts": 160, "moe_intermediate_size": 1536}
_MINISTRAL = _sizes(
    "ministral3", 131072, 3072, 9216, 26, 32, 8, 262144, head_dim=128, tie_word_embeddings=True
)
_MINISTRAL["rope_parameters"] = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_PHI_4_MINI = _sizes("phi3", 200064, 3072, 8192, 32, 24, 8, 131072, tie_word_embeddings=True) | {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 4096,
    "sliding_window": 262144,
    # The real factors differ, but there are as many.
    "rope_scaling": {"type": "longrope", "short_factor": 48 * [1.0], "long_factor": 48 * [32.0]},
}
_GRANITE_TINY = _sizes("granitemoehybrid", 100352, 1536, 512, 40, 12, 4, 131072, tie_word_embeddings=True) | {
    "layer_types": 4 * (5 * ["mamba"] + ["attention"] + 4 * ["mamba"]),
    "position_embedding_type": "nope",
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 48,
    "mamba_n_groups": 1,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}


def _granite(hidden, inner, heads, kv_heads, shared, mamba_heads, experts=0, top_k=0):
    sizes = _sizes(
        "granitemoehybrid", 100352, hidden, inner, 40, heads, kv_heads, 131072, tie_word_embeddings=True
    )
    mamba = {"mamba_n_heads": mamba_heads, "mamba_d_head": 2 * hidden // mamba_heads}
    feed = {"shared_intermediate_size": shared, "num_local_experts": experts, "num_experts_per_tok": top_k}
    return _GRANITE_TINY | sizes | mamba | feed


_GRANITE_MICRO = _granite(2048, 8192, 32, 8, 8192, 64)
_GRANITE_SMALL = _granite(4096, 768, 32, 8, 1536, 128, experts=72, top_k=10)
_GRANITE_350M = _granite(768, 2048, 12, 4, 2048, 48) | {
    "num_hidden_layers": 32,
    "max_position_embeddings": 32768,
    "layer_types": ["attention" if at in (10, 13, 17, 27) else "mamba" for at in range(32)],
}

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_PLAIN_QWEN = ["lm_head", "mtp.fc", "re:.*visual.*", "re:.*in_proj_[ab]$"]
_MIXERS = r"\.([qkvo]|out)_proj|in_proj_(qkv|z)"
_MLPS = r"\.(gate|up|down)_proj"
_LINEARS = f"{_MIXERS}|{_MLPS}"
_TEXT_MIXERS, _TEXT_MLPS = (rf"language_model.*({pattern})" for pattern in (_MIXERS, _MLPS))
_MODELOPT_KV = (("k_proj.k_scale", ("F32", ())), ("v_proj.v_scale", ("F32", ())))
_CHANNELS = {"strategy": "channel", "symmetric": True}
_TOKENS = {"strategy": "token", "dynamic": True}
_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "symmetric": True}
_LAST_MLPS = r"layers\.(5[6-9]|6[0-3])\.mlp\..*"
_qwen = partial(Release, table=tensors.qwen3_5, mtp="mtp.")
_qwen3 = partial(tensors.llama, qk_norm=True)

RELEASES = {
    "Qwen3.5-0.8B": _qwen(
        _qwen3_5(_QWEN_SMALL, 12, 768, 3072),
        totals={"total_size": 1746882752, "tensors": 488},
        float32=r"A_log|linear_attn\.norm",
    ),
    "Qwen3.6-27B": _qwen(_QWEN_27B, totals={"parameters": 27781427952}),
    "Qwen3.6-35B-A3B": _qwen(
        _QWEN_35B, table=partial(tensors.qwen3_5, stacked=True), totals={"total_size": 71903645408}
    ),
    "Qwen3.5-18B-REAP-A3B-Coding": Release(
        _QWEN_A3B | {"num_experts": 128, "torch_dtype": "float16"},
        tensors.qwen3_5,
        {"total_size": 37087995136},
        dtype="F16",
    ),
    "Qwen3.8-27B-FP8": _qwen(
        _with(_QWEN_27B, **_FP8), totals={"tensors": 1606}, quantized={_LINEARS: schemes.fp8_blocks}
    ),
    "Qwen3.6-35B-A3B-FP8": _qwen(
        _with(_QWEN_35B, **_FP8), totals={"tensors": 64196}, quantized={_LINEARS: schemes.fp8_blocks}
    ),
    "Qwen3.5-35B-A3B-GPTQ-Int4": _qwen(
        _with(
            _qwen3_5(_qwen3_5_text("qwen3_5_moe", 2048, None, 4, 16, 2, 32, num_experts=256, **_MOE)),
            quant_method="gptq",
            bits=4,
            group_size=128,
            sym=True,
            desc_act=False,
            modules_to_not_convert=[],
            dynamic={"lm_head": {}, "model.language_model.embed_tokens": {}}
            | {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")},
        ),
        totals={},
        quantized={r"language_model.*\.experts\..*": schemes.gptq},
    ),
    "Qwen3.6-27B in compressed-tensors int4": _qwen(
        _compressed(
            _QWEN_27B,
            "pack-quantized",
            _PLAIN_QWEN,
            _group(["Linear"], 4, "int", strategy="group", group_size=128, symmetric=False),
        ),
        totals={},
        quantized={_LINEARS: schemes.compressed_int4},
    ),
    "Qwen3.8-27B-NVFP4 from ModelOpt": _qwen(
        _modelopt_mixed(_QWEN_27B, tensors.qwen3_5, {_TEXT_MIXERS: "FP8", f"{_TEXT_MLPS}|lm_head": "NVFP4"}),
        totals={"tensors": 2194},
        quantized={_TEXT_MIXERS: schemes.modelopt_fp8, f"{_TEXT_MLPS}|lm_head": schemes.modelopt_nvfp4},
    ),
    "Qwen3.8-27B-NVFP4 from compressed-tensors": _qwen(
        _compressed(
            _QWEN_27B,
            "mixed-precision",
            [*_PLAIN_QWEN[1:], "re:^mtp.*"],
            _group([f"re:.*({_MIXERS}|lm_head|{_LAST_MLPS})$"], 8, "float", _TOKENS, **_CHANNELS)
            | {"format": "float-quantized"},
            _group([f"re:.*{_MLPS}$"], 4, "float", _NVFP4 | {"dynamic": "local"}, **_NVFP4)
            | {"format": "nvfp4-pack-quantized"},
            kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False},
        ),
        totals={"tensors": 1968},
        quantized={
            f"{_TEXT_MIXERS}|lm_head|{_LAST_MLPS}": schemes.fp8_channels,
            _TEXT_MLPS: schemes.compressed_nvfp4,
        },
        kv_scales=(("k_scale", ("BF16", (1,))), ("v_scale", ("BF16", (1,)))),
    ),
    "Qwen3-VL-4B": Release(
        _qwen3_vl("qwen3_vl", _QWEN3_4B, 24, 1024, 4096, [5, 11, 17]),
        tensors.qwen3_vl,
        {"parameters": 4437815808},
    ),
    "Qwen3-VL-30B-A3B-Instruct": Release(
        _qwen3_vl("qwen3_vl_moe", _QWEN3_A3B | {"num_hidden_layers": 48}, 27, 1152, 4304, [8, 16, 24]),
        tensors.qwen3_vl,
        {"parameters": 31070754032, "tensors": 882},
    ),
    "gemma-3-4b": Release(_GEMMA_3, tensors.gemma3, {"parameters": 4300079472}),
    "gemma-4-12B": Release(
        _gemma4("gemma4_unified", 3840, 48, 16, 8, 1, _GEMMA_4_EMBEDDER),
        tensors.gemma4,
        {"parameters": 11959730224, "tensors": 677},
    ),
    "gemma-4-31B": Release(
        _gemma4("gemma4", 5376, 60, 32, 16, 4, _GEMMA_4_TOWER),
        tensors.gemma4,
        {"total_size": 62546177752, "tensors": 1188},
    ),
    "Qwen3-4B-AWQ": Release(
        _with(
            _QWEN3_4B | {"torch_dtype": "float16"},
            quant_method="awq",
            version="gemm",
            bits=4,
            group_size=128,
            zero_point=True,
            modules_to_not_convert=None,
        ),
        _qwen3,
        {},
        {_LINEARS: schemes.awq},
    ),
    "Qwen3-30B-A3B-FP8": Release(
        _with(_QWEN3_A3B, **_FP8), tensors.qwen3_moe, {}, {_LINEARS: schemes.fp8_blocks}
    ),
    # Older releases of ModelOpt write no `quant_method`.
    "Qwen3-32B-FP8 from ModelOpt": Release(
        _with(
            _QWEN3_32B,
            quant_algo="FP8",
            config_groups={"group_0": {"weights": {"dynamic": False, "num_bits": 8, "type": "float"}}},
            ignore=["lm_head"],
            kv_cache_scheme="FP8",
            producer={"name": "modelopt", "version": "0.31.0"},
        ),
        _qwen3,
        {},
        {_LINEARS: schemes.modelopt_fp8},
        kv_scales=_MODELOPT_KV,
        beside={
            "quantization": {
                "quant_algo": "FP8",
                "kv_cache_quant_algo": "FP8",
                "exclude_modules": ["lm_head"],
            }
        },
    ),
    "gpt-oss-20b": Release(
        _gpt_oss(24, 32), tensors.gpt_oss, {"total_size": 13761264768}, {r"experts\..*_proj": schemes.mxfp4}
    ),
    "gpt-oss-120b": Release(
        _gpt_oss(36, 128), tensors.gpt_oss, {"total_size": 65248815744}, {r"experts\..*_proj": schemes.mxfp4}
    ),
    "GLM-4.5-Air": Release(
        _GLM_AIR, tensors.glm4_moe, {"parameters": 110468824832}, float32="correction", mtp="model.layers.46."
    ),
    "GLM-4.5-Air-FP8": Release(
        _compressed(
            _GLM_AIR | {"num_hidden_layers": 4},
            "float-quantized",
            [
                "lm_head",
                "model.layers.4.eh_proj",
                *(f"model.layers.{index}.mlp.gate" for index in range(1, 5)),
            ],
            _group(["Linear"], 8, "float", _TOKENS, **_CHANNELS),
        ),
        tensors.glm4_moe,
        {},
        {_LINEARS: schemes.fp8_channels},
        float32="correction",
        mtp="model.layers.4.",
    ),
    "GLM-4.7-NVFP4": Release(
        _modelopt(
            _GLM_4_7, ["lm_head", "model.layers.5*", *(f"model.layers.{i}.self_attn*" for i in range(5))]
        ),
        tensors.glm4_moe,
        {},
        {rf"layers\.(?!5\.).*{_MLPS}": schemes.modelopt_nvfp4},
        float32="correction",
        mtp="model.layers.5.",
        kv_scales=_MODELOPT_KV,
    ),
    "Mixtral-8x7B": Release(
        _sizes("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, num_local_experts=8, sliding_window=None),
        tensors.mixtral,
        {"total_size": 93405585408},
    ),
    "Devstral-Small-2507": Release(
        _sizes("mistral", 131072, 5120, 32768, 40, 32, 8, 131072, head_dim=128, sliding_window=None),
        tensors.llama,
        {"total_size": 47144806400, "tensors": 363},
    ),
    "Ministral-3-3B-Instruct-2512": Release(
        _with(
            {"model_type": "mistral3", "dtype": "bfloat16", "text_config": _MINISTRAL},
            quant_method="fp8",
            activation_scheme="static",
            weight_block_size=None,
            modules_to_not_convert=["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        ),
        tensors.mistral3,
        {"parameters": 3849090048},
        {f"language_model.*({_LINEARS})": schemes.mistral_fp8},
    ),
    "Phi-4-mini": Release(_PHI_4_MINI, tensors.phi3, {"total_size": 7672043520}),
    "granite-4.0-h-350m": Release(_GRANITE_350M, tensors.granite4, {"parameters": 340332224}),
    "granite-4.0-h-micro": Release(_GRANITE_MICRO, tensors.granite4, {"parameters": 3191396096}),
    "granite-4.0-h-small": Release(_GRANITE_SMALL, tensors.granite4, {"parameters": 32207337984}),
    "granite-4.0-h-tiny": Release(_GRANITE_TINY, tensors.granite4, {"total_size": 13878074496}),
}
