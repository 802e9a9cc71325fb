"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamp."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.llama import NAMING, NORMS, attention, model, window
from hotseat_engine.models.families.qwen import EXPERTS
from hotseat_engine.models.feed_forward.spec import Experts
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType


def gpt_oss(config: Any, dtype: DType) -> ModelSpec:
    alpha, limit = float(getattr(config, "swiglu_alpha", 1.702)), float(getattr(config, "swiglu_limit", 7.0))
    if min(alpha, limit) <= 0:
        raise ValueError(f"swiglu_alpha is {alpha} and swiglu_limit {limit}, and both must be positive")
    experts = Experts(
        names=replace(EXPERTS, router="mlp.router"),
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        inner=config.intermediate_size,
        bias=True,
        interleaved=True,
    )
    layers = [
        PreNorm(NORMS, attention(config, sinks=True, window=window(config, index)), None, experts)
        for index in range(config.num_hidden_layers)
    ]
    spec = model(config, dtype, layers, replace(NAMING, experts="transposed"))
    return replace(spec, activation=(alpha, limit))
