"""Finds a model's files, on the hub, in a bucket or in a folder, and reads what they say. Needs no torch.

Start at `inspect.py`, which turns a model's name into a checked `ModelSpec`. `files.py` opens one of the
`sources/`, `overrides.py` merges `--hf-overrides` into its config, and `tensors.py` checks its headers
against the spec. `quantization.py` reads what a config says of quantized weights, and `storages.py` what the
headers show. `pretrained.py` has transformers read configs and tokenizers. `tower.py` finds a vision tower,
`pooling/` is for models that embed or rerank, and `adapters/` for LoRA adapters.
"""
