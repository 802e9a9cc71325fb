"""Mistral and Ministral: Llama, in some releases with a sliding window, or with queries that grow."""

from typing import Any

from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.llama import MLP, NORMS, attention, model, window
from hotseat_engine.models.feed_forward.spec import Mlp
from hotseat_engine.models.mixers.attention.spec import QueryGrowth
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

TYPES = ("mistral", "ministral", "ministral3")


def mistral(config: Any, dtype: DType) -> ModelSpec:
    if config.model_type not in TYPES:
        raise Unservable(
            "UnsupportedArchitecture",
            f"its text model is a {config.model_type}, which is not supported; {', '.join(TYPES)} are",
        )
    rope, growth = config.rope_parameters, None
    if config.model_type == "ministral3" and (beta := rope.get("llama_4_scaling_beta")):
        growth = QueryGrowth(float(beta), rope["original_max_position_embeddings"])
    mlp = Mlp(MLP, config.intermediate_size)
    layers = [
        PreNorm(NORMS, attention(config, window=window(config, index), query_growth=growth), mlp)
        for index in range(config.num_hidden_layers)
    ]
    return model(config, dtype, layers)
