"""Llama 2 and 3, SmolLM and their like."""

from typing import Any

from hotseat_engine.errors import Unservable
from hotseat_engine.models.rope import rope_from
from hotseat_engine.models.spec import DType, ModelSpec


def llama(config: Any, dtype: DType) -> ModelSpec:
    if config.hidden_act != "silu":
        raise Unservable("UnsupportedArchitecture", f"hidden_act {config.hidden_act} is not supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return ModelSpec(
        dtype=dtype,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope=rope_from(config.rope_parameters, head_dim),
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        attention_scale=head_dim**-0.5,
    )
