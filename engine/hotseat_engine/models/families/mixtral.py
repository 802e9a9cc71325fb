"""Mixtral: Mistral with experts in place of each MLP."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.llama import NORMS, attention, model, window
from hotseat_engine.models.families.qwen import EXPERTS
from hotseat_engine.models.feed_forward.spec import Experts
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

# When transformers stacks the experts, it also renames their block to Qwen's `mlp`.
_EXPERTS = replace(
    EXPERTS,
    router="block_sparse_moe.gate",
    gate="block_sparse_moe.experts.{}.w1",
    up="block_sparse_moe.experts.{}.w3",
    down="block_sparse_moe.experts.{}.w2",
    stacked_router=EXPERTS.router,
)


def mixtral(config: Any, dtype: DType) -> ModelSpec:
    experts = Experts(
        names=_EXPERTS,
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        inner=config.intermediate_size,
    )
    layer = PreNorm(NORMS, attention(config, window=window(config, 0)), None, experts)
    return model(config, dtype, [layer] * config.num_hidden_layers)
