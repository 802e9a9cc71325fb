"""Llama 2 and 3, SmolLM and their like. Most other families reuse these names and functions."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.feed_forward.spec import Mlp, MlpNames
from hotseat_engine.models.mixers.attention.spec import Attention, AttentionNames
from hotseat_engine.models.rope import rope_from
from hotseat_engine.models.scope import Naming
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import Layer, PreNorm, PreNormNames
from hotseat_engine.models.tensors import DType

NAMING = Naming(
    prefix="model.",
    layers="layers",
    norm="norm",
    embedding="model.embed_tokens.weight",
    head="lm_head.weight",
)
NORMS = PreNormNames(mixer_norm="input_layernorm", feed_norm="post_attention_layernorm")
ATTENTION = AttentionNames(
    q="self_attn.q_proj",
    k="self_attn.k_proj",
    v="self_attn.v_proj",
    out="self_attn.o_proj",
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    sinks="self_attn.sinks",
)
MLP = MlpNames(gate_up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")


def llama(config: Any, dtype: DType) -> ModelSpec:
    mlp = Mlp(MLP, config.intermediate_size, getattr(config, "mlp_bias", False))
    return model(config, dtype, [PreNorm(NORMS, attention(config), mlp)] * config.num_hidden_layers)


def attention(config: Any, rope_parameters: dict[str, Any] | None = None, **changes: Any) -> Attention:
    """Llama's attention, with `changes` to its fields."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bias = getattr(config, "attention_bias", False)
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError(
            f"{config.num_key_value_heads} key-value heads do not divide {config.num_attention_heads} heads"
        )
    plain = Attention(
        names=ATTENTION,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=rope_from(rope_parameters or config.rope_parameters, head_dim, config.max_position_embeddings),
        qkv_bias=bias,
        out_bias=bias,
    )
    return replace(plain, **changes)


def window(config: Any, layer: int) -> int:
    """A layer's sliding window, or 0. A config without `layer_types` has its window in every layer."""
    kinds = getattr(config, "layer_types", None)
    sliding = not kinds or kinds[layer] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or 0) if sliding else 0


def model(
    config: Any, dtype: DType, layers: Sequence[Layer], naming: Naming = NAMING, **fields: Any
) -> ModelSpec:
    """A model of these layers, with the settings that all families' configs spell alike."""
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise Unservable("UnsupportedArchitecture", f"the activation {activation} is not supported")
    ropes = [layer.mixer.rope for layer in layers if isinstance(layer.mixer, Attention) and layer.mixer.rope]
    return ModelSpec(
        dtype=dtype,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        max_positions=max([config.max_position_embeddings, *(rope.context for rope in ropes)]),
        rope_switch=max((rope.switch for rope in ropes), default=0),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        naming=naming,
        activation="silu" if activation == "silu" else "gelu",
        **fields,
    )
