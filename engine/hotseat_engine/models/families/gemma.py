"""Gemma 2 and 3: norms on both sides of each branch, and a sliding window in most layers."""

from collections.abc import Sequence
from typing import Any

from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.llama import MLP, attention, model, window
from hotseat_engine.models.feed_forward.spec import Mlp
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import Layer, Sandwich, SandwichNames
from hotseat_engine.models.tensors import DType

SANDWICH_NORMS = SandwichNames(
    mixer_norm="input_layernorm",
    after_mixer="post_attention_layernorm",
    feed_norm="pre_feedforward_layernorm",
    after_feed="post_feedforward_layernorm",
)


def gemma2(config: Any, dtype: DType) -> ModelSpec:
    ropes = dict.fromkeys(config.layer_types, config.rope_parameters)
    return _model(config, dtype, ropes, cap=float(config.attn_logit_softcapping or 0))


def gemma3(config: Any, dtype: DType) -> ModelSpec:
    return _model(config, dtype, config.rope_parameters, qk_norm=True, whole_tiles=True)


def gemma(config: Any, dtype: DType, layers: Sequence[Layer], **fields: Any) -> ModelSpec:
    """A model of these layers, with the settings that every generation of Gemma has."""
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise Unservable("UnsupportedArchitecture", "its attention is bidirectional, so it cannot generate")
    scale, cap = config.hidden_size**0.5, float(config.final_logit_softcapping or 0)
    return model(config, dtype, layers, embedding_scale=scale, logits_cap=cap, **fields)


def _model(config: Any, dtype: DType, ropes: dict[str, Any], **changes: Any) -> ModelSpec:
    scale, mlp = config.query_pre_attn_scalar**-0.5, Mlp(MLP, config.intermediate_size)
    layers = [
        Sandwich(
            SANDWICH_NORMS,
            attention(config, ropes[kind], scale=scale, window=window(config, index), **changes),
            mlp,
        )
        for index, kind in enumerate(config.layer_types)
    ]
    return gemma(config, dtype, layers, offset_norms=True)
