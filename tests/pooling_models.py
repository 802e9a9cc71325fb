"""The real embedders and rerankers that tests use, and tiny random ones that need no download or torch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
GRANITE_EMBEDDING = "ibm-granite/granite-embedding-small-english-r2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
HIDDEN, CLS, SEP, PAD, VOCABULARY = 32, 256, 257, 258, 259


def write_json(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


def write_pair_tokenizer(folder):
    """Its tokens are the bytes. It makes `[CLS] text [SEP]`, and `[CLS] query [SEP] document [SEP]`."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["[CLS]", "[SEP]", "[PAD]"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", CLS), ("[SEP]", SEP)]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        **{f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad")},
    }
    write_json(folder / "tokenizer_config.json", settings)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_modules(folder, *stages):
    """Each stage after the Transformer is its class's name and its config, or None if it has no files."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(stages, 1):
        path, name = f"{index}_{kind}", f"sentence_transformers.models.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": name})
        if config is not None:
            write_json(folder / path / "config.json", config)
    write_json(folder / "modules.json", modules)


def write_embedder(folder, *, seed=0, inner=64, **config):
    """A BERT whose embedding is the normalized mean. It has 520 bytes of weights for each of `inner`."""
    _write_bert(folder, "BertModel", "", {}, seed, inner, config)
    pooling = {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": True}
    write_modules(folder, ("Pooling", pooling), ("Normalize", None))
    return folder


def write_reranker(folder, *, seed=0, inner=64, labels=1, **config):
    """A BERT cross-encoder, whose scores pass a sigmoid."""
    config = {"id2label": {label: f"LABEL_{label}" for label in range(labels)}} | config
    head = {"classifier": (labels, HIDDEN)}
    _write_bert(folder, "BertForSequenceClassification", "bert.", head, seed, inner, config)
    return folder


def _write_bert(folder, architecture, prefix, head, seed, inner, config):
    write_pair_tokenizer(folder)
    config = {
        "model_type": "bert",
        "architectures": [architecture],
        "dtype": "float32",
        "vocab_size": VOCABULARY,
        "pad_token_id": PAD,
        "hidden_size": HIDDEN,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
    } | config
    write_json(folder / "config.json", config)

    square, norm = (HIDDEN, HIDDEN), (HIDDEN,)
    tables = {"word": VOCABULARY, "position": config["max_position_embeddings"], "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings": (rows, HIDDEN) for name, rows in tables.items()}
    shapes |= {"embeddings.LayerNorm": norm, "pooler.dense": square}
    parts = {f"attention.self.{name}": square for name in ("query", "key", "value")}
    parts |= {"attention.output.dense": square, "attention.output.LayerNorm": norm, "output.LayerNorm": norm}
    parts |= {"intermediate.dense": (inner, HIDDEN), "output.dense": (HIDDEN, inner)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"encoder.layer.{layer}.{name}": shape for name, shape in parts.items()}
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in ({prefix + name: shape for name, shape in shapes.items()} | head).items():
        noise = random.standard_normal(shape, np.float32)
        tensors[f"{name}.weight"] = noise * np.float32(shape[1] ** -0.5) if shape[1:] else 1 + noise / 10
        if not name.endswith("_embeddings"):
            tensors[f"{name}.bias"] = random.standard_normal(shape[0], np.float32) / 10
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
