"""The tensors of each family's 16-bit checkpoints. A table maps each name to its shape."""

from types import SimpleNamespace


def under(prefix, table):
    return {prefix + name: shape for name, shape in table.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def with_biases(table):
    return table | {name.removesuffix("weight") + "bias": shape[:1] for name, shape in table.items()}


def repeated(prefix, tables):
    return {f"{prefix}{i}.{name}": shape for i, table in enumerate(tables) for name, shape in table.items()}


def mlp(hidden, inner):
    return weights(gate_proj=(inner, hidden), up_proj=(inner, hidden), down_proj=(hidden, inner))


def norms(c):
    return weights(input_layernorm=(c.hidden_size,), post_attention_layernorm=(c.hidden_size,))


def attention(c, *, gated=False, qk_norm=False, qkv_bias=False):
    dim = getattr(c, "head_dim", c.hidden_size // c.num_attention_heads)
    q, kv = c.num_attention_heads * dim, (c.num_key_value_heads * dim, c.hidden_size)
    table = weights(q_proj=(q * (1 + gated), c.hidden_size), k_proj=kv, v_proj=kv)
    table = (with_biases(table) if qkv_bias else table) | weights(o_proj=(c.hidden_size, q))
    return under("self_attn.", table | (weights(q_norm=(dim,), k_norm=(dim,)) if qk_norm else {}))


def decoder(c, layers, prefix="model.", tied=None):
    table = (c.vocab_size, c.hidden_size)
    body = weights(embed_tokens=table, norm=(c.hidden_size,)) | repeated("layers.", layers)
    return under(prefix, body) | (
        {} if (c.tie_word_embeddings if tied is None else tied) else weights(lm_head=table)
    )


def llama(config, prefix="model.", **options):
    c = SimpleNamespace(**config)
    layer = norms(c) | attention(c, **options) | under("mlp.", mlp(c.hidden_size, c.intermediate_size))
    return decoder(c, [layer] * c.num_hidden_layers, prefix)


def qwen3_moe(config):
    c = SimpleNamespace(**config)
    return decoder(
        c, [norms(c) | attention(c, qk_norm=True) | _experts(c, c.num_experts)] * c.num_hidden_layers
    )


def qwen3_5(config, *, stacked=False):
    """A config without a `text_config` is of a text model that transformers saved: no tower, and no MTP."""
    c = SimpleNamespace(**config.get("text_config", config))
    hidden, heads = c.hidden_size, c.linear_num_value_heads
    values = heads * c.linear_value_head_dim
    channels = 2 * c.linear_num_key_heads * c.linear_key_head_dim + values
    linear = {"A_log": (heads,), "dt_bias": (heads,)} | weights(
        in_proj_qkv=(channels, hidden),
        in_proj_z=(values, hidden),
        in_proj_a=(heads, hidden),
        in_proj_b=(heads, hidden),
        conv1d=(channels, 1, c.linear_conv_kernel_dim),
        norm=(c.linear_value_head_dim,),
        out_proj=(hidden, values),
    )
    if hasattr(c, "num_experts"):
        shared = under("shared_expert.", mlp(hidden, c.shared_expert_intermediate_size))
        feed = _experts(c, c.num_experts, stacked) | under(
            "mlp.", shared | weights(shared_expert_gate=(1, hidden))
        )
    else:
        feed = under("mlp.", mlp(hidden, c.intermediate_size))
    mixers = {
        "linear_attention": under("linear_attn.", linear),
        "full_attention": attention(c, gated=True, qk_norm=True),
    }
    layers = [norms(c) | mixers[kind] | feed for kind in c.layer_types]
    table = decoder(c, layers, "model.language_model.", config["tie_word_embeddings"])
    if "text_config" not in config:
        return table
    mtp = repeated("layers.", layers[-1:]) | weights(
        fc=(hidden, 2 * hidden), norm=(hidden,), pre_fc_norm_embedding=(hidden,), pre_fc_norm_hidden=(hidden,)
    )
    return table | under("mtp.", mtp) | under("model.visual.", _qwen_tower(config["vision_config"], hidden))


def qwen3_vl(config):
    """Its experts are stacked, with their inputs first."""
    c = SimpleNamespace(**config["text_config"])
    hidden = c.hidden_size
    if count := getattr(c, "num_experts", 0):
        inner = c.moe_intermediate_size
        stacks = {"gate_up_proj": (count, hidden, 2 * inner), "down_proj": (count, inner, hidden)}
        feed = under("experts.", stacks) | weights(gate=(count, hidden))
    else:
        feed = mlp(hidden, c.intermediate_size)
    layer = norms(c) | attention(c, qk_norm=True) | under("mlp.", feed)
    table = decoder(c, [layer] * c.num_hidden_layers, "model.language_model.")
    return table | under("model.visual.", _qwen_tower(config["vision_config"], hidden))


def gemma3(config):
    c, vision = SimpleNamespace(**config["text_config"]), config["vision_config"]
    layer = _gemma_layer(c.hidden_size, c.intermediate_size) | attention(c, qk_norm=True)
    wide = vision["hidden_size"]
    projector = {"mm_input_projection_weight": (wide, c.hidden_size)} | weights(mm_soft_emb_norm=(wide,))
    return (
        decoder(c, [layer] * c.num_hidden_layers, "language_model.model.")
        | under("vision_tower.vision_model.", _siglip(vision))
        | under("multi_modal_projector.", projector)
    )


def gemma4(config):
    """The larger kinds, in which every sixth layer has wider heads, and takes its values from its keys."""
    c, vision = SimpleNamespace(**config["text_config"]), SimpleNamespace(**config["vision_config"])
    wider = {"head_dim": c.global_head_dim, "num_key_value_heads": c.num_global_key_value_heads}
    full = attention(SimpleNamespace(**vars(c) | wider), qk_norm=True)
    del full["self_attn.v_proj.weight"]
    rest = _gemma_layer(c.hidden_size, c.intermediate_size) | {"layer_scalar": (1,)}
    six = [rest | attention(c, qk_norm=True)] * 5 + [rest | full]
    table = decoder(c, six * (c.num_hidden_layers // 6), "model.language_model.")
    if config["model_type"] == "gemma4_unified":
        wide, pixels = vision.mm_embed_dim, 3 * 48 * 48
        own = weights(patch_ln1=(pixels,), patch_dense=(wide, pixels), patch_ln2=(wide,), pos_norm=(wide,))
        table |= under("model.vision_embedder.", with_biases(own) | {"pos_embedding": (1120, 2, wide)})
        table["model.embed_audio.embedding_projection.weight"] = (c.hidden_size, 640)
    else:
        wide = vision.hidden_size
        layer = _gemma_layer(wide, vision.intermediate_size) | attention(vision, qk_norm=True)
        layer = {name.replace("_proj.", "_proj.linear."): shape for name, shape in layer.items()}
        own = repeated("encoder.layers.", [layer] * vision.num_hidden_layers)
        own |= under(
            "patch_embedder.",
            weights(input_proj=(wide, 768)) | {"position_embedding_table": (2, 10240, wide)},
        )
        table |= under("model.vision_tower.", own | {"std_bias": (wide,), "std_scale": (wide,)})
    return table | {"model.embed_vision.embedding_projection.weight": (c.hidden_size, wide)}


def mixtral(config):
    c = SimpleNamespace(**config)
    up, count = (c.intermediate_size, c.hidden_size), c.num_local_experts
    experts = repeated("experts.", [weights(w1=up, w2=up[::-1], w3=up)] * count)
    feed = under("block_sparse_moe.", experts | weights(gate=(count, c.hidden_size)))
    return decoder(c, [norms(c) | attention(c) | feed] * c.num_hidden_layers)


def glm4_moe(config):
    c = SimpleNamespace(**config)
    hidden, table = c.hidden_size, (c.vocab_size, c.hidden_size)
    mixer = norms(c) | attention(c, qk_norm=c.use_qk_norm, qkv_bias=True)
    dense = mixer | under("mlp.", mlp(hidden, c.intermediate_size))
    sparse = (
        mixer | _experts(c, c.n_routed_experts) | {"mlp.gate.e_score_correction_bias": (c.n_routed_experts,)}
    )
    sparse |= under("mlp.shared_experts.", mlp(hidden, c.moe_intermediate_size))
    mtp = sparse | weights(embed_tokens=table, enorm=(hidden,), hnorm=(hidden,), eh_proj=(hidden, 2 * hidden))
    mtp |= under("shared_head.", weights(norm=(hidden,), head=table))
    leading = c.first_k_dense_replace
    return decoder(c, [dense] * leading + [sparse] * (c.num_hidden_layers - leading) + [mtp])


def gpt_oss(config):
    c = SimpleNamespace(**config)
    hidden, inner, count = c.hidden_size, c.intermediate_size, c.num_local_experts
    experts = {
        "gate_up_proj": (count, hidden, 2 * inner),
        "gate_up_proj_bias": (count, 2 * inner),
        "down_proj": (count, inner, hidden),
        "down_proj_bias": (count, hidden),
    }
    layer = norms(c) | with_biases(attention(c) | {"mlp.router.weight": (count, hidden)})
    layer |= {"self_attn.sinks": (c.num_attention_heads,)} | under("mlp.experts.", experts)
    return decoder(c, [layer] * c.num_hidden_layers)


def phi3(config):
    c = SimpleNamespace(**config)
    hidden, inner = c.hidden_size, c.intermediate_size
    qkv = hidden + 2 * c.num_key_value_heads * hidden // c.num_attention_heads
    layer = norms(c) | under("self_attn.", weights(qkv_proj=(qkv, hidden), o_proj=(hidden, hidden)))
    layer |= under("mlp.", weights(gate_up_proj=(2 * inner, hidden), down_proj=(hidden, inner)))
    return decoder(c, [layer] * c.num_hidden_layers)


def granite4(config):
    c = SimpleNamespace(**config)
    hidden, heads, count = c.hidden_size, c.mamba_n_heads, c.num_local_experts
    inner, shared = c.mamba_expand * hidden, c.shared_intermediate_size
    channels = inner + 2 * c.mamba_n_groups * c.mamba_d_state
    mamba = dict.fromkeys(("A_log", "D", "dt_bias"), (heads,))
    mamba |= with_biases(weights(conv1d=(channels, 1, c.mamba_d_conv)))
    mamba |= weights(in_proj=(inner + channels + heads, hidden), norm=(inner,), out_proj=(hidden, inner))
    experts = {"router.layer.weight": (count, hidden)} | weights(
        input_linear=(count, 2 * c.intermediate_size, hidden),
        output_linear=(count, hidden, c.intermediate_size),
    )
    feed = under("block_sparse_moe.", experts) if count else {}
    feed |= under("shared_mlp.", weights(input_linear=(2 * shared, hidden), output_linear=(hidden, shared)))
    mixers = {"mamba": under("mamba.", mamba), "attention": attention(c)}
    return decoder(c, [norms(c) | mixers[kind] | feed for kind in c.layer_types])


def mistral3(config):
    """Every release has Pixtral's tower: 24 layers that are 1,024 wide."""
    hidden, wide = config["text_config"]["hidden_size"], 1024
    square = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), (wide, wide))
    block = weights(attention_norm=(wide,), ffn_norm=(wide,)) | under("attention.", weights(**square))
    block |= under("feed_forward.", mlp(wide, 4 * wide))
    tower = weights(patch_conv=(wide, 3, 14, 14), ln_pre=(wide,)) | repeated(
        "transformer.layers.", [block] * 24
    )
    projector = weights(norm=(wide,), linear_1=(hidden, wide), linear_2=(hidden, hidden))
    projector["patch_merger.merging_layer.weight"] = (wide, 4 * wide)
    text = under("language_model.", llama(config["text_config"]))
    return text | under("vision_tower.", tower) | under("multi_modal_projector.", projector)


def _experts(c, count, stacked=False):
    hidden, inner = c.hidden_size, c.moe_intermediate_size
    experts = repeated("experts.", [mlp(hidden, inner)] * count)
    if stacked:
        experts = {
            "experts.gate_up_proj": (count, 2 * inner, hidden),
            "experts.down_proj": (count, hidden, inner),
        }
    return under("mlp.", experts | weights(gate=(count, hidden)))


def _gemma_layer(hidden, inner):
    names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    return {f"{name}_layernorm.weight": (hidden,) for name in names} | under("mlp.", mlp(hidden, inner))


def _siglip(config):
    wide, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    layer = weights(layer_norm1=(wide,), layer_norm2=(wide,))
    layer |= under(
        "self_attn.", weights(**dict.fromkeys(("q_proj", "k_proj", "v_proj", "out_proj"), (wide, wide)))
    )
    layer |= under("mlp.", weights(fc1=(inner, wide), fc2=(wide, inner)))
    table = repeated("encoder.layers.", [layer] * config["num_hidden_layers"]) | weights(
        post_layernorm=(wide,)
    )
    table["embeddings.patch_embedding.weight"] = (wide, 3, patch, patch)
    positions = (config["image_size"] // patch) ** 2
    return with_biases(table) | {"embeddings.position_embedding.weight": (positions, wide)}


def _qwen_tower(config, out):
    wide, inner = config["hidden_size"], config["intermediate_size"]
    block = weights(norm1=(wide,), norm2=(wide,)) | under(
        "attn.", weights(qkv=(3 * wide, wide), proj=(wide, wide))
    )
    block |= under("mlp.", weights(linear_fc1=(inner, wide), linear_fc2=(wide, inner)))
    merger = weights(norm=(wide,), linear_fc1=(4 * wide, 4 * wide), linear_fc2=(out, 4 * wide))
    table = repeated("blocks.", [block] * config["depth"]) | under("merger.", merger)
    deepstack = [merger | weights(norm=(4 * wide,))] * len(config.get("deepstack_visual_indexes", ()))
    table |= repeated("deepstack_merger_list.", deepstack)
    table["patch_embed.proj.weight"] = (wide, 3, 2, 16, 16)
    return with_biases(table) | weights(pos_embed=(2304, wide))
