"""Granite: Llama with four multipliers, dense or with experts. Granite 4 may have Mamba-2 layers."""

import math
from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.llama import MLP, NORMS, attention, model
from hotseat_engine.models.families.qwen import EXPERTS
from hotseat_engine.models.feed_forward.spec import Experts, Mlp, MlpNames
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.mixers.mamba.spec import Mamba, MambaNames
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
_MAMBA = MambaNames(
    entry="mamba.in_proj",
    convolution="mamba.conv1d",
    norm="mamba.norm",
    out="mamba.out_proj",
    log_decay="mamba.A_log",
    step_bias="mamba.dt_bias",
    skip="mamba.D",
)


def granite(config: Any, dtype: DType) -> ModelSpec:
    mlp = Mlp(MLP, config.intermediate_size, config.mlp_bias)
    return _model(config, dtype, [PreNorm(NORMS, _attention(config), mlp)] * config.num_hidden_layers)


def granite_moe(config: Any, dtype: DType) -> ModelSpec:
    return _model(
        config, dtype, [PreNorm(NORMS, _attention(config), None, _experts(config))] * config.num_hidden_layers
    )


def granite4(config: Any, dtype: DType) -> ModelSpec:
    """A layer mixes by attention or by Mamba-2, and feeds a shared MLP, experts, or both."""
    if len(config.layer_types) != config.num_hidden_layers:
        raise ValueError(
            f"{len(config.layer_types)} layer_types do not fit {config.num_hidden_layers} layers"
        )
    mlp = Mlp(_SHARED_MLP, config.shared_intermediate_size) if config.shared_intermediate_size else None
    experts = _experts(config) if config.num_local_experts else None
    if not (mlp or experts):
        raise ValueError("shared_intermediate_size and num_local_experts are both 0")
    spec = _model(
        config, dtype, [PreNorm(NORMS, _mixer(config, kind), mlp, experts) for kind in config.layer_types]
    )
    # transformers saves empty tensors for a shared MLP of size 0.
    return spec if mlp else replace(spec, naming=replace(spec.naming, unread=(r".*\.shared_mlp\..*",)))


def _mixer(config: Any, kind: str) -> Attention | Mamba:
    if kind in ("mamba", "linear_attention"):
        return _mamba(config)
    if kind not in ("attention", "full_attention"):
        raise Unservable("UnsupportedArchitecture", f"Granite 4's layer type {kind} is not supported")
    mixer = _attention(config)
    return mixer if config.position_embedding_type == "rope" else replace(mixer, rope=None)


def _mamba(config: Any) -> Mamba:
    if config.hidden_act != "silu":
        raise Unservable(
            "UnsupportedArchitecture", f"the activation {config.hidden_act} is not supported in Mamba layers"
        )
    least, most = config.time_step_limit or (0.0, math.inf)
    return Mamba(
        names=_MAMBA,
        groups=config.mamba_n_groups,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        convolution_bias=bool(config.mamba_conv_bias),
        projection_bias=bool(config.mamba_proj_bias),
        least_step=float(least),
        most_step=float(most) if math.isfinite(most) else None,
    )


def _experts(config: Any) -> Experts:
    return Experts(
        names=_EXPERTS,
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        inner=config.intermediate_size,
    )


def _attention(config: Any) -> Attention:
    return attention(config, scale=float(config.attention_multiplier))


def _model(config: Any, dtype: DType, layers: list[PreNorm]) -> ModelSpec:
    return model(
        config,
        dtype,
        layers,
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logits_divisor=float(config.logits_scaling),
    )
