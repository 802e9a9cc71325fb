"""Granite: Llama with four multipliers, dense or with experts."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.llama import MLP, NORMS, attention, model
from hotseat_engine.models.families.qwen import EXPERTS
from hotseat_engine.models.feed_forward.spec import Experts, Mlp, MlpNames
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

_EXPERTS = replace(
    EXPERTS,
    router="block_sparse_moe.router.layer",
    stacked_gate_up="block_sparse_moe.input_linear.weight",
    stacked_down="block_sparse_moe.output_linear.weight",
)
_SHARED_MLP = MlpNames(gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear")


def granite(config: Any, dtype: DType) -> ModelSpec:
    mlp = Mlp(MLP, config.intermediate_size, config.mlp_bias)
    return _model(config, dtype, PreNorm(NORMS, _attention(config), mlp))


def granite_moe(config: Any, dtype: DType) -> ModelSpec:
    experts = Experts(
        names=_EXPERTS,
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        inner=config.intermediate_size,
    )
    return _model(config, dtype, PreNorm(NORMS, _attention(config), None, experts))


def granite4(config: Any, dtype: DType) -> ModelSpec:
    """Granite 4 shares one config among its dense, Mamba and expert models. This is the dense one."""
    if config.num_local_experts or not set(config.layer_types) <= {"attention", "full_attention"}:
        raise Unservable(
            "UnsupportedArchitecture",
            "this Granite 4 model has Mamba layers or experts; only the dense ones are supported, "
            "such as ibm-granite/granite-4.0-350m",
        )
    mixer = _attention(config)
    if config.position_embedding_type != "rope":
        mixer = replace(mixer, rope=None)
    return _model(config, dtype, PreNorm(NORMS, mixer, Mlp(_SHARED_MLP, config.shared_intermediate_size)))


def _attention(config: Any) -> Attention:
    return attention(config, scale=float(config.attention_multiplier))


def _model(config: Any, dtype: DType, layer: PreNorm) -> ModelSpec:
    return model(
        config,
        dtype,
        [layer] * config.num_hidden_layers,
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logits_divisor=float(config.logits_scaling),
    )
