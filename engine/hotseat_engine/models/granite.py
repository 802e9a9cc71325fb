"""Dense Granite: Llama with four multipliers."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.llama import llama
from hotseat_engine.models.spec import DType, ModelSpec


def granite(config: Any, dtype: DType) -> ModelSpec:
    return replace(
        llama(config, dtype),
        attention_scale=float(config.attention_multiplier),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logits_divisor=float(config.logits_scaling),
    )


def granite4(config: Any, dtype: DType) -> ModelSpec:
    """Granite 4 shares one config among its dense, Mamba and expert models. This is the dense one."""
    if config.num_local_experts or not set(config.layer_types) <= {"attention", "full_attention"}:
        raise Unservable(
            "UnsupportedArchitecture",
            "this Granite 4 model has Mamba layers or experts; only the dense ones are supported, "
            "such as ibm-granite/granite-4.0-350m",
        )
    spec = granite(config, dtype)
    return replace(
        spec,
        intermediate_size=config.shared_intermediate_size,
        rope=spec.rope if config.position_embedding_type == "rope" else None,
        gate_up_names=("shared_mlp.input_linear",),
        down_name="shared_mlp.output_linear",
    )
