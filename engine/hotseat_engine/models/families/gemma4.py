"""Gemma 4: larger heads in its full layers and, by size, shared KV, layer embeddings, or experts."""

from typing import Any

from msgspec.structs import asdict, replace

from hotseat_engine.errors import Unservable
from hotseat_engine.models.cache import PagedCache
from hotseat_engine.models.families.gemma import SANDWICH_NORMS, gemma
from hotseat_engine.models.families.llama import ATTENTION, MLP, NAMING, attention, window
from hotseat_engine.models.feed_forward.spec import ExpertNames, Experts, Mlp
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.spec import Assistant, ModelSpec
from hotseat_engine.models.stack.spec import Gemma4, Gemma4Names, LayerEmbeddings
from hotseat_engine.models.tensors import DType

_LAYER = Gemma4Names(
    **asdict(SANDWICH_NORMS),
    scalar="layer_scalar",
    after_mlp="post_feedforward_layernorm_1",
    experts_norm="pre_feedforward_layernorm_2",
    after_experts="post_feedforward_layernorm_2",
    router_norm="router.scale",
    expert_scales="router.per_expert_scale",
    embedding_gate="per_layer_input_gate",
    embedding_out="per_layer_projection",
    after_embedding="post_per_layer_input_norm",
)
# Google's releases stack the experts, and quantized ones store them apart.
_EXPERTS = ExpertNames(
    router="router.proj",
    gate="experts.{}.gate_proj",
    up="experts.{}.up_proj",
    down="experts.{}.down_proj",
    stacked_gate_up="experts.gate_up_proj",
    stacked_down="experts.down_proj",
)


def gemma4(config: Any, dtype: DType) -> ModelSpec:
    size = getattr(config, "hidden_size_per_layer_input", None) or 0
    if size and config.vocab_size_per_layer_input != config.vocab_size:
        raise Unservable("UnsupportedArchitecture", "vocab_size_per_layer_input differs from vocab_size")
    embeddings = LayerEmbeddings(
        size=size,
        table="embed_tokens_per_layer",
        projection="per_layer_model_projection",
        norm="per_layer_projection_norm",
    )
    # The first layers write KV. Each of the rest reads that of the last writer of its own kind.
    kinds, writers = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    last = {kind: index for index, kind in enumerate(kinds[:writers])}
    layers = [_layer(config, i, None if i < writers else last[kind], size) for i, kind in enumerate(kinds)]
    # Published checkpoints still hold the K and V weights of the layers that only read.
    unread = tuple(rf".*\.layers\.{i}\.self_attn\.[kv]_(proj|norm)\..*" for i in range(writers, len(kinds)))
    naming = replace(NAMING, unread=unread)
    return gemma(config, dtype, layers, naming=naming, layer_embeddings=embeddings if size else None)


def gemma4_assistant(config: Any, target: ModelSpec) -> ModelSpec:
    """A drafter. Each of its layers attends to the target's last KV of the same kind, sliding or full."""
    text, layers = config.text_config, []
    last = {
        bool(cache.window): (index, cache.shape)
        for index, cache in enumerate(target.caches)
        if isinstance(cache, PagedCache) and cache.reads is None
    }
    for index in range(text.num_hidden_layers):
        reads, shape = last.get(bool(window(text, index)), (0, None))
        mixer = _attention(text, index, reads)
        if mixer.cache(target).shape != shape or config.backbone_hidden_size != target.hidden_size:
            raise Unservable("InvalidArguments", "it is the assistant of another model; use this model's own")
        # In transformers, the assistant's window reaches one position further back than its config says.
        mixer = replace(mixer, window=mixer.window and mixer.window + 1)
        layers.append(Gemma4(_LAYER, mixer, Mlp(MLP, text.intermediate_size)))
    # These tensors only narrow down which rows of the head to compute, and the engine computes them all.
    naming = replace(NAMING, unread=(r"masked_embedding\..*",))
    link = Assistant(target_hidden_size=target.hidden_size, entry="pre_projection", exit="post_projection")
    spec = gemma(text, target.dtype, layers, naming=naming, link=link)
    return replace(spec, tied_embeddings=config.tie_word_embeddings, logits_cap=0.0)


def _layer(config: Any, index: int, reads: int | None, embedding_size: int) -> Gemma4:
    mlp = Mlp(MLP, config.intermediate_size * (2 if reads is not None and config.use_double_wide_mlp else 1))
    experts = None
    if getattr(config, "enable_moe_block", False):
        experts = Experts(
            names=_EXPERTS,
            count=config.num_experts,
            top_k=config.top_k_experts,
            inner=config.moe_intermediate_size,
        )
    return Gemma4(_LAYER, _attention(config, index, reads), mlp, experts, embedding_size)


def _attention(config: Any, index: int, reads: int | None) -> Attention:
    kind = config.layer_types[index]
    keys_are_values = config.attention_k_eq_v and kind == "full_attention"
    return attention(
        config.per_layer_config[index],
        config.rope_parameters[kind],
        scale=1.0,
        window=window(config, index),
        qk_norm=True,
        v_norm=True,
        names=replace(ATTENTION, v=ATTENTION.k) if keys_are_values else ATTENTION,
        reads=reads,
        whole_tiles=config.use_bidirectional_attention == "vision" and kind == "sliding_attention",
    )
