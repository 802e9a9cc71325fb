"""Tiny random checkpoints of every family, made and written by transformers. Each can be served."""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models import write_tokenizer

SIZES = {
    "vocab_size": 257,
    "eos_token_id": 256,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 5.0,
}
GRANITE_4 = GRANITE | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 72,
    "layer_types": ["attention", "attention"],
    "mamba_n_heads": 4,
    "tie_word_embeddings": True,
}
GRANITE_HYBRID = GRANITE_4 | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 10,
    "mamba_chunk_size": 32,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"sliding_window": 21}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
DELTA_NET = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
QWEN3_NEXT = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 28}
QWEN3_5_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
}
GLM_4 = {
    "head_dim": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
}
GPT_OSS = WINDOW | {
    "head_dim": 16,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1.5e5,
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}
QWEN3_VL = {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [4, 2, 2]},
}
QWEN_EYES = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 48,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
GEMMA = WINDOW | {
    "head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
}
GEMMA_3 = GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA_4 = GEMMA | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
GEMMA_4_SMALL = GEMMA | {
    "global_head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": 2 * GEMMA["layer_types"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 257,
}
GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
}
GEMMA_EYES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 64}
MINISTRAL_3 = {
    "head_dim": 16,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
PHI_3 = {"pad_token_id": 0}
PHI_4_MINI = PHI_3 | {
    "original_max_position_embeddings": 200,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.2, 5.0, 30.0]},
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
PIXTRAL = GEMMA_EYES | {"head_dim": 8, "image_size": 8, "patch_size": 2}
# A model type, and how it differs from `SIZES`.
TINY_MODELS = {
    "llama3 rope, wide heads": ("llama", {"rope_parameters": LLAMA_3_ROPE, "head_dim": 20}),
    "linear rope, tied head": (
        "llama",
        {
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
            "tie_word_embeddings": True,
        },
    ),
    "biases, no groups": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "granite": ("granite", GRANITE),
    "granite 4 with rope": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite 4 with nope": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    "granite 4 hybrid": ("granitemoehybrid", GRANITE_HYBRID),
    "granite 4 hybrid moe": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 4, "num_experts_per_tok": 2, "mamba_n_groups": 2},
    ),
    "granite moe": ("granitemoe", GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "mistral": ("mistral", WINDOW),
    "ministral": ("ministral", WINDOW | {"head_dim": 16, "layer_types": GEMMA["layer_types"]}),
    "ministral 3": ("ministral3", MINISTRAL_3),
    "mistral small 3": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": None, "vision_config": PIXTRAL},
    ),
    "ministral 3 with eyes": (
        "mistral3",
        MINISTRAL_3 | {"model_type": "ministral3", "vision_config": PIXTRAL},
    ),
    "phi-3": ("phi3", PHI_3 | WINDOW | {"num_key_value_heads": 4}),
    "phi-4-mini": ("phi3", PHI_4_MINI),
    "qwen3 with yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3-vl": ("qwen3_vl", QWEN3_VL | {"vision_config": QWEN_EYES}),
    "qwen3-vl moe": ("qwen3_vl_moe", QWEN3_VL | EXPERTS | {"vision_config": QWEN_EYES}),
    "qwen3-next": ("qwen3_next", QWEN3_NEXT),
    "qwen3.5": ("qwen3_5", DELTA_NET | QWEN3_5_ROPE | {"vision_config": QWEN_EYES}),
    "qwen3.5 moe": ("qwen3_5_moe", QWEN3_NEXT | QWEN3_5_ROPE | {"vision_config": QWEN_EYES}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "glm4 moe": ("glm4_moe", GLM_4),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gemma 2": ("gemma2", GEMMA | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0}),
    "gemma 3": ("gemma3_text", GEMMA_3),
    "gemma 3 with eyes": (
        "gemma3",
        GEMMA_3
        | {
            "final_logit_softcapping": None,
            "vision_config": GEMMA_EYES | {"image_size": 32, "patch_size": 2},
        },
    ),
    "gemma 4": ("gemma4_text", GEMMA_4),
    "gemma 4 unified": (
        "gemma4_unified",
        GEMMA_4
        | {"vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}},
    ),
    "gemma 4 with shared kv": ("gemma4_text", GEMMA_4_SMALL),
    "gemma 4 with experts and eyes": (
        "gemma4",
        GEMMA_4
        | GEMMA_4_EXPERTS
        | {
            "vision_config": GEMMA_EYES
            | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
        },
    ),
}


def save_tiny(name, folder, *, max_shard_size="1GB", **changes):
    """Returns transformers' model. With `vision_config=None`, it is a multimodal model's text model alone."""
    kind, fields = TINY_MODELS[name]
    fields, auto = copy.deepcopy(SIZES | fields | changes), AutoModelForCausalLM
    if fields.get("vision_config", {}) is None:
        kind = f"{kind}_text"
        del fields["vision_config"]
    if "vision_config" in fields:
        fields = {"vision_config": fields.pop("vision_config"), "text_config": fields}
        auto = AutoModelForImageTextToText
    return save_random(auto, AutoConfig.for_model(kind, **fields), folder, 0, max_shard_size)


def add_mtp(folder):
    """Gives a tiny Qwen3-Next the `mtp.*` tensors of the published ones, which transformers has no model for.

    Returns those outside its layer, and a model of one layer with the rest.
    """
    config = AutoConfig.from_pretrained(folder, num_hidden_layers=1, layer_types=["full_attention"])
    layer, hidden = save_random(AutoModelForCausalLM, config, folder / "mtp", 1), config.hidden_size
    stored = load_file(folder / "mtp" / "model.safetensors")
    outside = {f"pre_fc_norm_{name}": torch.randn(hidden) / 2 for name in ("embedding", "hidden")}
    outside["fc"] = torch.randn(hidden, 2 * hidden) / 5
    tensors = load_file(folder / "model.safetensors") | {
        f"mtp.{name}.weight": x for name, x in outside.items()
    }
    inside = [name for name in stored if name.startswith(("model.layers.", "model.norm."))]
    tensors |= {name.replace("model.", "mtp.", 1): stored[name] for name in inside}
    save_file(tensors, folder / "model.safetensors")
    return outside, layer.model


def save_assistant(folder, hidden=24, family="gemma4", **changes):
    """The drafter of "gemma 4", or of "gemma 4 unified"."""
    text = copy.deepcopy(SIZES | GEMMA_4) | {"hidden_size": hidden, "vocab_size_per_layer_input": 0}
    fields = {
        "text_config": text | {"model_type": f"{family}_text"},
        "backbone_hidden_size": SIZES["hidden_size"],
    }
    return save_random(
        AutoModelForCausalLM, AutoConfig.for_model(f"{family}_assistant", **fields | changes), folder, 1
    )


def save_speculating(name, folder):
    """A "qwen3-next" with MTP, or a "gemma 4" with an assistant, whose drafts are right about half the time.

    The last token's embedding outweighs the layers, and the drafter passes it on to the target's head.
    Returns the `--speculative-config`, without the number of tokens.
    """
    save_tiny(name, folder, tie_word_embeddings=False)
    hidden, file = SIZES["hidden_size"], folder / "model.safetensors"
    passing = torch.cat((torch.eye(hidden), torch.randn(hidden, hidden) / 200), dim=1)
    if name == "qwen3-next":
        add_mtp(folder)
        tensors = load_file(file)
        tensors["model.embed_tokens.weight"] *= 50
        tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
        tensors |= {"mtp.fc.weight": 50 * passing, "mtp.norm.weight": tensors["model.norm.weight"].clone()}
        save_file(tensors, file)
        return {"method": "qwen3_next_mtp"}
    tensors, own = load_file(file), folder / "assistant" / "model.safetensors"
    tensors["model.embed_tokens.weight"] *= 4
    save_file(tensors, file)
    save_assistant(own.parent, hidden=hidden, tie_word_embeddings=False)
    shared = {name: tensors[name] for name in ("lm_head.weight", "model.norm.weight")}
    save_file(load_file(own) | shared | {"pre_projection.weight": 5 * passing}, own)
    return {"method": "mtp", "model": str(own.parent)}


def save_random(auto, config, folder, seed, max_shard_size="1GB"):
    torch.manual_seed(seed)
    # Only eager attention caps its scores.
    reference = auto.from_config(config, attn_implementation="eager").eval()
    for name, tensor in reference.state_dict().items():
        if name.endswith("A_log"):
            # Some heads remember the whole prompt.
            tensor.uniform_(-5, 1)
        elif name.endswith("gate_up_proj_bias"):
            # Some of gpt-oss's activations pass its clamp, on either side.
            tensor.normal_(0, 5)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("put_min", "put_max")):
            # Some of the activations in Gemma 4's tower pass these bounds.
            tensor.uniform_(0.7, 1.5).mul_(-1 if name.endswith("min") else 1)
        elif tensor.is_floating_point():
            tensor.normal_(*((0.0, 0.2) if tensor.dim() > 1 else (0.5, 0.5)))
    reference.save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder)
    return reference
