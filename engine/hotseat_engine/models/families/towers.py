"""The families' vision towers. Each function takes the whole model's config.

It returns the tower under each of the names that checkpoints give it, the published ones first.
"""

import math
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.activations import nonlinearity
from hotseat_engine.models.towers.spec import (
    AnyTower,
    Blocks,
    Gemma3Tower,
    Gemma4Embedder,
    Gemma4Tower,
    Idefics3Tower,
    QwenTower,
    VitNames,
)

# Qwen's processors allow four times this, whose activations alone would take gigabytes. It is 4 megapixels.
_QWEN_TOKENS = 4096
# The default of Gemma 4's processor.
_GEMMA_4_TOKENS = 280
_SIGLIP = VitNames(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    layers="encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)
_QWEN = VitNames(
    patches="patch_embed.proj",
    positions="pos_embed",
    layers="blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    out="attn.proj",
    mlp_norm="norm2",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


def idefics3(config: Any) -> list[AnyTower]:
    return [Idefics3Tower(prefix="vision_model.", **_siglip(config, config.scale_factor))]


def gemma3(config: Any) -> list[AnyTower]:
    vision = config.vision_config
    merge = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
    tower = Gemma3Tower(prefix="vision_tower.vision_model.", **_siglip(config, merge))
    return [tower, replace(tower, prefix="vision_tower.")]


def qwen(config: Any) -> list[AnyTower]:
    vision = config.vision_config
    # Qwen3.5 has no deepstack, whatever its config lists.
    deepstack = vision.deepstack_visual_indexes if config.model_type.startswith("qwen3_vl") else ()
    tower = QwenTower(
        **_ends(config),
        prefix="visual.",
        names=_QWEN,
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        frames=vision.temporal_patch_size,
        max_tokens=_QWEN_TOKENS,
        hidden_size=vision.hidden_size,
        norm_eps=1e-6,
        blocks=_blocks(vision, vision.depth, vision.num_heads, vision.hidden_act),
        side=math.isqrt(vision.num_position_embeddings),
        rope_theta=float(vision.rope_parameters["rope_theta"]),
        deepstack=tuple(layer for layer in deepstack if layer < vision.depth),
    )
    return [tower]


def gemma4(config: Any) -> list[AnyTower]:
    vision = config.vision_config
    blocks = _blocks(vision, vision.num_hidden_layers, vision.num_attention_heads, vision.hidden_activation)
    tower = Gemma4Tower(
        **_ends(config),
        prefix="vision_tower.",
        patch=vision.patch_size,
        merge=vision.pooling_kernel_size,
        max_tokens=min(_GEMMA_4_TOKENS, (vision.position_embedding_size // vision.pooling_kernel_size) ** 2),
        hidden_size=vision.hidden_size,
        norm_eps=vision.rms_norm_eps,
        blocks=replace(blocks, kv_heads=vision.num_key_value_heads, head_dim=vision.head_dim),
        longest=vision.position_embedding_size,
        rope_theta=float(vision.rope_parameters["rope_theta"]),
        clipped=vision.use_clipped_linears,
        standardized=vision.standardize,
        blank_token=config.text_config.pad_token_id,
    )
    return [tower]


def gemma4_unified(config: Any) -> list[AnyTower]:
    vision = config.vision_config
    tower = Gemma4Embedder(
        **_ends(config),
        prefix="vision_embedder.",
        projector="embed_vision.embedding_projection",
        patch=vision.model_patch_size,
        merge=1,
        max_tokens=min(_GEMMA_4_TOKENS, vision.mm_posemb_size**2),
        hidden_size=vision.mm_embed_dim,
        norm_eps=vision.rms_norm_eps,
        longest=vision.mm_posemb_size,
    )
    projector = "embed_vision.multimodal_embedder.embedding_projection"
    return [tower, replace(tower, prefix="embed_vision.", projector=projector)]


def _ends(config: Any) -> dict[str, Any]:
    return {"token": config.image_token_id, "output_size": config.text_config.hidden_size}


def _siglip(config: Any, merge: int) -> dict[str, Any]:
    vision = config.vision_config
    side = vision.image_size // vision.patch_size
    return _ends(config) | {
        "names": _SIGLIP,
        "patch": vision.patch_size,
        "merge": merge,
        "max_tokens": (side // merge) ** 2,
        "hidden_size": vision.hidden_size,
        "norm_eps": vision.layer_norm_eps,
        "blocks": _blocks(vision, vision.num_hidden_layers, vision.num_attention_heads, vision.hidden_act),
        "side": side,
    }


def _blocks(vision: Any, count: int, heads: int, activation: str) -> Blocks:
    return Blocks(
        count=count,
        heads=heads,
        kv_heads=heads,
        head_dim=vision.hidden_size // heads,
        inner=vision.intermediate_size,
        activation=nonlinearity(activation),
    )
