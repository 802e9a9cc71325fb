"""The families that the engine runs, by the `model_type` of their config.

A family is a function from transformers' config to a `ModelSpec`. It chooses the layers, and gives the names
that its checkpoints use. Read `llama.py` first, since the others say how they differ from it.
`towers.py` does the same for the vision towers of those that take images.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import (
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    idefics3,
    llama,
    mistral,
    mixtral,
    phi,
    qwen,
    qwen3_5,
    qwen3_next,
    towers,
)
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import DType
from hotseat_engine.models.towers.spec import AnyTower

Family = Callable[[Any, DType], ModelSpec]


def _text_side(family: Family, *others: str) -> Family:
    """The family for the text model of a multimodal checkpoint. It does not read the `others` modules."""

    def text_side(config: Any, dtype: DType) -> ModelSpec:
        spec = family(config.text_config, dtype)
        unread = (*spec.naming.unread, rf"(model\.)?({'|'.join(others)})\..*")
        tied = bool(config.tie_word_embeddings)
        return replace(spec, tied_embeddings=tied, naming=replace(spec.naming, unread=unread))

    return text_side


FAMILIES: dict[str, Family] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "ministral": mistral.mistral,
    "ministral3": mistral.mistral,
    "mistral3": _text_side(mistral.mistral, "vision_tower", "multi_modal_projector"),
    "idefics3": _text_side(idefics3.idefics3, "vision_model", "connector"),
    "smolvlm": _text_side(idefics3.idefics3, "vision_model", "connector"),
    "phi3": phi.phi3,
    "mixtral": mixtral.mixtral,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite4,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3,
    "qwen3_vl": _text_side(qwen.qwen3, "visual"),
    "qwen3_vl_moe": _text_side(qwen.qwen3, "visual"),
    "qwen3_next": qwen3_next.qwen3_next,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5": _text_side(qwen3_5.qwen3_5, "visual"),
    "qwen3_5_moe_text": qwen3_5.qwen3_5,
    "qwen3_5_moe": _text_side(qwen3_5.qwen3_5, "visual"),
    "glm4_moe": glm4_moe.glm4_moe,
    "gpt_oss": gpt_oss.gpt_oss,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma3": _text_side(gemma.gemma3, "vision_tower", "multi_modal_projector"),
    "gemma4_text": gemma4.gemma4,
    "gemma4": _text_side(gemma4.gemma4, "vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    "gemma4_unified_text": gemma4.gemma4,
    "gemma4_unified": _text_side(gemma4.gemma4, "vision_embedder", "embed_vision", "embed_audio"),
}
# The vision towers of the multimodal families that take images.
TOWERS: dict[str, Callable[[Any], list[AnyTower]]] = {
    "idefics3": towers.idefics3,
    "smolvlm": towers.idefics3,
    "qwen3_vl": towers.qwen,
    "qwen3_vl_moe": towers.qwen,
    "qwen3_5": towers.qwen,
    "qwen3_5_moe": towers.qwen,
    "gemma3": towers.gemma3,
    "gemma4": towers.gemma4,
    "gemma4_unified": towers.gemma4_unified,
}
# Drafters in the model's own checkpoint.
MTP: dict[str, Family] = {
    "qwen3_next": qwen3_next.qwen3_next_mtp,
    "qwen3_5_text": qwen3_5.qwen3_5_mtp,
    "qwen3_5": qwen3_5.qwen3_5_mtp,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_mtp,
    "qwen3_5_moe": qwen3_5.qwen3_5_mtp,
    "glm4_moe": glm4_moe.glm4_moe_mtp,
}
# Drafters in a checkpoint of their own, which are made for one target.
ASSISTANTS: dict[str, Callable[[Any, ModelSpec], ModelSpec]] = {
    "gemma4_assistant": gemma4.gemma4_assistant,
    "gemma4_unified_assistant": gemma4.gemma4_assistant,
}
