"""Phi-3, 3.5 and 4: Llama, with one tensor for q, k and v, and one for gate and up."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.llama import ATTENTION, MLP, NORMS, attention, model
from hotseat_engine.models.feed_forward.spec import Mlp
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_engine.models.tensors import DType

_QKV = "self_attn.qkv_proj"
_ATTENTION = replace(ATTENTION, q=_QKV, k=_QKV, v=_QKV)
_MLP = replace(MLP, gate_up=("mlp.gate_up_proj",))


def phi3(config: Any, dtype: DType) -> ModelSpec:
    # The long models state a window that is wider than their context, and so have none.
    window = config.sliding_window or 0
    mixer = attention(config, names=_ATTENTION, window=window * (window < config.max_position_embeddings))
    layer = PreNorm(NORMS, mixer, Mlp(_MLP, config.intermediate_size))
    return model(config, dtype, [layer] * config.num_hidden_layers)
