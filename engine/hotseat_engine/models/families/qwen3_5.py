"""Qwen3.5 and later: Qwen3-Next with DeltaNet's projections stored apart, and dense or all of experts."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.qwen import EXPERTS
from hotseat_engine.models.families.qwen3_next import DELTA_NET, hybrid_model, mtp_model
from hotseat_engine.models.feed_forward.spec import Experts
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import DType

_DELTA_NET = replace(
    DELTA_NET,
    qkvz=("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    ba=("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
)


def qwen3_5(config: Any, dtype: DType) -> ModelSpec:
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "swish", "silu"):
        raise Unservable("UnsupportedArchitecture", f"output_gate_type is {gate}; only swish is supported")
    spec = hybrid_model(config, dtype, _DELTA_NET, lambda _: _experts(config))
    # A checkpoint whose config was cut down to the text model's may still hold the vision tower.
    unread = (*spec.naming.unread, r"(model\.)?(language_model\.)?visual\..*")
    return replace(spec, naming=replace(spec.naming, unread=unread))


def qwen3_5_mtp(config: Any, dtype: DType) -> ModelSpec:
    text = config.get_text_config()
    return mtp_model(text, dtype, _experts(text))


def _experts(config: Any) -> Experts | None:
    if config.model_type != "qwen3_5_moe_text":
        return None
    return Experts(
        names=EXPERTS,
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        inner=config.moe_intermediate_size,
    )
