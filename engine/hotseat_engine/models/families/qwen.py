"""Qwen2, with biases on q, k and v; and Qwen3, with norms on q and k, dense or with experts."""

from typing import Any

from hotseat_engine.models.families.llama import MLP, NORMS, attention, model, window
from hotseat_engine.models.feed_forward.spec import ExpertNames, Experts, Mlp
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

EXPERTS = ExpertNames(
    router="mlp.gate",
    gate="mlp.experts.{}.gate_proj",
    up="mlp.experts.{}.up_proj",
    down="mlp.experts.{}.down_proj",
    stacked_gate_up="mlp.experts.gate_up_proj",
    stacked_down="mlp.experts.down_proj",
)
# The sections of M-RoPE in a config that states none.
_SECTIONS = dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), (24, 20, 20)) | dict.fromkeys(
    ("qwen3_5_text", "qwen3_5_moe_text"), (11, 11, 10)
)


def qwen2(config: Any, dtype: DType) -> ModelSpec:
    return _model(config, dtype, qkv_bias=True, out_bias=False)


def qwen3(config: Any, dtype: DType) -> ModelSpec:
    return _model(config, dtype, qk_norm=True)


def experts(config: Any, layer: int) -> Experts | None:
    """A layer's experts, or None if it has a plain MLP."""
    count = getattr(config, "num_experts", 0)
    if not count or layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step:
        return None
    return Experts(
        names=EXPERTS,
        count=count,
        top_k=config.num_experts_per_tok,
        inner=config.moe_intermediate_size,
        # Qwen3-VL always normalizes, and its config has no field for that.
        normalized=config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob,
    )


def rope_parameters(config: Any) -> dict[str, Any]:
    return {"mrope_section": _SECTIONS.get(config.model_type), **config.rope_parameters}


def _model(config: Any, dtype: DType, **changes: Any) -> ModelSpec:
    layers = []
    for index in range(config.num_hidden_layers):
        mixer = attention(config, rope_parameters(config), window=window(config, index), **changes)
        sparse = experts(config, index)
        layers.append(PreNorm(NORMS, mixer, None if sparse else Mlp(MLP, config.intermediate_size), sparse))
    return model(config, dtype, layers)
