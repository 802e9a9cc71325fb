"""Mistral: Llama, in some releases with a sliding window."""

from typing import Any

from hotseat_engine.models.families.llama import MLP, NORMS, attention, model, window
from hotseat_engine.models.feed_forward.spec import Mlp
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType


def mistral(config: Any, dtype: DType) -> ModelSpec:
    mixers = (attention(config, window=window(config, index)) for index in range(config.num_hidden_layers))
    mlp = Mlp(MLP, config.intermediate_size)
    return model(config, dtype, [PreNorm(NORMS, mixer, mlp) for mixer in mixers])
