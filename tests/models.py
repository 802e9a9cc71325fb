"""The real models that tests use, and a tiny random one that needs no download."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_350M = "ibm-granite/granite-4.0-350m"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# The vocabulary begins with this many printable ASCII characters.
_PRINTABLE = 94


def write_tokenizer(folder):
    """Its tokens are the bytes, and `<end>` as 256."""
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny_model(folder, *, seed=0, inner=64, shards=1, legible=False, **config):
    """A Llama whose tokens are bytes, in float32. It has 768 bytes of weights for each of `inner`.

    If it is `legible`, each greedy token is a printable character, and so an event of its own in a stream.
    """
    write_tokenizer(folder)
    hidden, random = 32, np.random.default_rng(seed)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "vocab_size": 257,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "eos_token_id": 256,
    } | config
    (folder / "config.json").write_text(json.dumps(config))

    head = config.get("head_dim", hidden // 2)
    shapes = {"model.embed_tokens": (257, hidden), "lm_head": (257, hidden), "model.norm": (hidden,)}
    for layer in range(2):
        parts = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        parts |= {f"self_attn.{name}_proj": (2 * head if name == "q" else head, hidden) for name in "qkv"}
        parts["self_attn.o_proj"] = (hidden, 2 * head)
        parts |= {
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    tensors = {
        f"{name}.weight": random.standard_normal(shape, np.float32)
        * np.float32(shape[-1] ** -0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }
    if legible:
        tensors["lm_head.weight"][_PRINTABLE:] = 0
    names = (
        [f"model-{shard + 1}-of-{shards}.safetensors" for shard in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    weight_map = {tensor: names[index % shards] for index, tensor in enumerate(tensors)}
    for name in names:
        save_file(
            {tensor: tensors[tensor] for tensor in tensors if weight_map[tensor] == name}, folder / name
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
