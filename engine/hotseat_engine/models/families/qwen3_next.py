"""Qwen3-Next: Gated DeltaNet in most layers and gated attention in the rest, with a shared expert."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.llama import MLP, NAMING, NORMS, attention, model
from hotseat_engine.models.families.qwen import experts, rope_parameters
from hotseat_engine.models.feed_forward.spec import Experts, Mlp, MlpNames
from hotseat_engine.models.mixers.delta_net.spec import DeltaNet, DeltaNetNames
from hotseat_engine.models.spec import ModelSpec, Mtp
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

DELTA_NET = DeltaNetNames(
    qkvz="linear_attn.in_proj_qkvz",
    ba="linear_attn.in_proj_ba",
    convolution="linear_attn.conv1d",
    norm="linear_attn.norm",
    out="linear_attn.out_proj",
    log_decay="linear_attn.A_log",
    decay_bias="linear_attn.dt_bias",
)
_SHARED_EXPERT = MlpNames(
    gate_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    down="mlp.shared_expert.down_proj",
    output_gate="mlp.shared_expert_gate",
)
_MTP = Mtp(embedding_norm="pre_fc_norm_embedding", state_norm="pre_fc_norm_hidden", entry="fc")


def qwen3_next(config: Any, dtype: DType) -> ModelSpec:
    return hybrid_model(config, dtype, DELTA_NET, partial(experts, config))


def qwen3_next_mtp(config: Any, dtype: DType) -> ModelSpec:
    return mtp_model(config, dtype, experts(config, 0))


def hybrid_model(
    config: Any, dtype: DType, names: DeltaNetNames, experts_of: Callable[[int], Experts | None]
) -> ModelSpec:
    """`experts_of` gives a layer's experts, or None if it has a plain MLP."""
    layers = [
        _layer(config, _delta_net(config, names) if kind == "linear_attention" else None, experts_of(index))
        for index, kind in enumerate(config.layer_types)
    ]
    return model(config, dtype, layers, replace(NAMING, unread=(r"mtp\..*",)), offset_norms=True)


def mtp_model(config: Any, dtype: DType, sparse: Experts | None) -> ModelSpec:
    """The one layer that the model's checkpoint holds for multi-token prediction."""
    naming = replace(NAMING, prefix="mtp.", unread=(r"(?!mtp\.).*",))
    return model(config, dtype, [_layer(config, None, sparse)], naming, offset_norms=True, link=_MTP)


def _layer(config: Any, delta_net: DeltaNet | None, sparse: Experts | None) -> PreNorm:
    mixer = delta_net or attention(config, rope_parameters(config), qk_norm=True, gated=True)
    if sparse is None:
        return PreNorm(NORMS, mixer, Mlp(MLP, config.intermediate_size))
    return PreNorm(NORMS, mixer, Mlp(_SHARED_EXPERT, config.shared_expert_intermediate_size), sparse)


def _delta_net(config: Any, names: DeltaNetNames) -> DeltaNet:
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    if heads % key_heads:
        raise ValueError(f"{key_heads} linear key heads do not divide {heads} linear value heads")
    return DeltaNet(
        names=names,
        key_heads=key_heads,
        heads=heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
