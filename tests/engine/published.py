"""The configs of the large models that users serve, as far as they decide a tensor's shape."""

import copy

from transformers import AutoConfig

from hotseat_engine.models.families import FAMILIES

_GEMMA_4 = {"vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
_GEMMA_4_LARGE = _GEMMA_4 | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
}


def _sizes(hidden, inner, layers, heads, kv_heads):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


CONFIGS = {
    # These are transformers' defaults.
    "Qwen3-Next-80B-A3B": ("qwen3_next", {}),
    "Qwen3-VL-235B-A22B": (
        "qwen3_vl_moe",
        _sizes(4096, 12288, 94, 64, 4)
        | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
    ),
    "gemma-4-31B": (
        "gemma4",
        _GEMMA_4_LARGE | _sizes(5376, 21504, 60, 32, 16) | {"num_global_key_value_heads": 4},
    ),
    "gemma-4-26B-A4B": (
        "gemma4",
        _GEMMA_4_LARGE
        | _sizes(2816, 2112, 30, 16, 8)
        | {"num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "gemma-4-E2B": (
        "gemma4",
        _GEMMA_4
        | _sizes(1536, 6144, 35, 8, 1)
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
        | {"layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"])},
    ),
}


def published(name):
    """Returns the model's config and its spec."""
    kind, fields = copy.deepcopy(CONFIGS[name])
    config = AutoConfig.for_model(kind, **fields if kind == "qwen3_next" else {"text_config": fields})
    return config, FAMILIES[kind](config, "bfloat16")
