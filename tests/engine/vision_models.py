"""Tiny random checkpoints that take images, with their processors' files and a chat template.

`reference_inputs` gives what transformers' model takes, and `reference_tokens` what it then generates.
"""

import copy
import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from tests.engine import references
from tests.engine.references import SIZES, TINY_MODELS

_TRANSFORMER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
_HALVES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.25, 0.4]}
# Each kind has its special tokens, which begin with the placeholder, and how its template writes an image.
_IDEFICS3 = {
    "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    "written": "<image>",
    "vision": _TRANSFORMER | {"image_size": 16, "patch_size": 2},
    "config": {"scale_factor": 2, "pad_token_id": 0},
    "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 16},
    "images": _HALVES
    | {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    },
}
_QWEN = {
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "vision": {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_heads": 4,
        "out_hidden_size": SIZES["hidden_size"],
        "patch_size": 4,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 1],
    },
    "config": {"vision_start_token_id": 258, "vision_end_token_id": 259, "video_token_id": 260},
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "images": _HALVES
    | {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 256, "longest_edge": 4096},
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
    },
}
_GEMMA_3 = {
    "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "roles": ["image_token", "boi_token", "eoi_token"],
    "written": "<start_of_image>",
    "vision": _TRANSFORMER | {"image_size": 40, "patch_size": 4, "vision_use_head": False},
    "config": {"mm_tokens_per_image": 25, "boi_token_index": 258, "eoi_token_index": 259},
    "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 25},
    "images": _HALVES | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 40, "width": 40}},
}
_GEMMA_4_IMAGES = {"patch_size": 2, "pooling_kernel_size": 3, "max_soft_tokens": 70}
_GEMMA_4 = {
    "tokens": ["<|image|>", "<|image>", "<image|>"],
    "roles": ["image_token", "boi_token", "eoi_token"],
    "written": "<|image|>",
    "vision": _TRANSFORMER
    | {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "position_embedding_size": 256,
        "patch_size": 2,
        "standardize": True,
    },
    "config": {"boi_token_id": 258, "eoi_token_id": 259},
    "processor": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
    "images": _GEMMA_4_IMAGES | {"image_processor_type": "Gemma4ImageProcessor"},
}
_CLIPPED = _GEMMA_4 | {"vision": _GEMMA_4["vision"] | {"use_clipped_linears": True, "standardize": False}}
_UNIFIED = _GEMMA_4 | {
    "vision": {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 70, "output_proj_dims": 32},
    "processor": {"processor_class": "Gemma4UnifiedProcessor", "image_seq_length": 70},
    "images": _GEMMA_4_IMAGES | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
# A model type, how its text model differs from `SIZES`, and its kind of tower.
VISION_MODELS = {
    "idefics3": ("idefics3", {"model_type": "llama"}, _IDEFICS3),
    "qwen3-vl": (*TINY_MODELS["qwen3-vl"], _QWEN),
    "qwen3-vl moe": (*TINY_MODELS["qwen3-vl moe"], _QWEN),
    "qwen3.5": (*TINY_MODELS["qwen3.5"], _QWEN),
    "qwen3.5 moe": (*TINY_MODELS["qwen3.5 moe"], _QWEN),
    "gemma 3": (*TINY_MODELS["gemma 3 with eyes"], _GEMMA_3),
    "gemma 4": ("gemma4", references.GEMMA_4 | references.GEMMA_4_EXPERTS | _BOTH_WAYS, _GEMMA_4),
    "gemma 4 small": ("gemma4", references.GEMMA_4_SMALL, _CLIPPED),
    "gemma 4 unified": ("gemma4_unified", references.GEMMA_4 | _BOTH_WAYS, _UNIFIED),
}
IMAGE_TOKEN = 257
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}assistant:"
)


def save_vision(name, folder, *, vision=None, images=None, **changes):
    """Returns transformers' model. `vision` changes its tower, and `images` its image processor."""
    kind, text, own = copy.deepcopy(VISION_MODELS[name])
    vocabulary = {"vocab_size": IMAGE_TOKEN + len(own["tokens"])}
    text = SIZES | text | vocabulary | changes
    text.pop("vision_config", None)
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    placeholder = {"image_token_index" if kind == "gemma3" else "image_token_id": IMAGE_TOKEN}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=own["vision"] | (vision or {}), **own["config"] | placeholder
    )
    reference = references.save_random(transformers.AutoModelForImageTextToText, config, folder, seed=0)

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(own["tokens"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["extra_special_tokens"] = dict(zip(own.get("roles", ()), own["tokens"], strict=False))
    settings["chat_template"] = _TEMPLATE.replace("IMAGE", own["written"])
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(settings["chat_template"])
    (folder / "processor_config.json").write_text(json.dumps(own["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(own["images"] | (images or {})))
    return reference


def picture(width=40, height=24, seed=0):
    # Pillow is imported here, since the GPU kit saves these models and lacks it.
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def reference_inputs(folder, messages, pictures):
    """The model's inputs for a chat, whose parts of the type `image` stand for `pictures`.

    The processors of Qwen and Gemma 4 need torchvision for their videos, so their text is expanded here.
    """
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    if kind in ("idefics3", "gemma3"):
        settings = json.loads((folder / "processor_config.json").read_text())
        named = settings.pop("processor_class")
        images = getattr(transformers, named.replace("Processor", "ImageProcessorPil")).from_pretrained(
            folder
        )
        processor = getattr(transformers, named)(images, tokenizer, **settings)
        return dict(processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))

    if kind.startswith("qwen"):
        inputs = dict(
            transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
        )
        placeholder = "<|image_pad|>"
        runs = [placeholder * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
    else:
        images = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
        if kind == "gemma4_unified":
            # Its own processor needs torchvision too. It joins a token's patches into one.
            images.patch_size, images.pooling_kernel_size = images.patch_size * images.pooling_kernel_size, 1
        inputs, placeholder = dict(images(pictures, return_tensors="pt")), "<|image|>"
        runs = [
            f"<|image>{placeholder * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")
        ]
    first, *rest = text.split(placeholder)
    text = first + "".join(run + after for run, after in zip(runs, rest, strict=True))
    tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    return inputs | {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE_TOKEN).long()}


@torch.inference_mode()
def reference_tokens(reference, inputs, count):
    """The first `count` greedy tokens, past any end token."""
    generated = reference.generate(
        **inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0
    )
    return generated[0, inputs["input_ids"].shape[1] :].tolist()
