"""Finds a model's files, on the hub, in a bucket or in a folder, and reads what they say. Needs no torch.

Start at `inspect.py`, which turns a model's name into a checked `ModelSpec`. `files.py` opens a `Source`
(`source.py`), which is a `folder.py`, a `hub.py` or a `bucket.py`. The last reads through `object_store.py`,
in `ranges.py`. `cache.py` trims what they download. `tensors.py` checks the headers against the spec.
`quantization.py` reads what a config says of quantized weights, and `storages.py` what the headers show.
`pooling.py` tells a model's task, from its config and from sentence-transformers' files (`modules.py`).
`pretrained.py` is the one use of transformers, and `partial_files.py` cleans up after downloads.
`adapter.py` and `peft_config.py` do for a LoRA adapter what `inspect.py` does for a model.
"""
