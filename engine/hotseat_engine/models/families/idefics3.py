"""The text model of Idefics3 and SmolVLM, which is Llama under a prefix of its own."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.families.llama import NAMING, llama
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import DType

_NAMING = replace(NAMING, prefix="model.text_model.", embedding="model.text_model.embed_tokens.weight")


def idefics3(config: Any, dtype: DType) -> ModelSpec:
    if config.model_type != "llama":
        raise Unservable(
            "UnsupportedArchitecture", f"its text model is {config.model_type}; only llama is supported"
        )
    return replace(llama(config, dtype), naming=_NAMING)
