"""Chooses each step's tokens, and keeps track of their KV blocks. It owns no tensors.

Read `batch.py` for what a step takes and gives, `sequence.py` for a request's state, and then `scheduler.py`.
Below that, `kv_cache.py` gives each sequence its blocks from `block_pool.py`, whose prefix cache spills into
`offload.py`. `adapter_slots.py` gives it a slot for its LoRA adapter, and
`ngram.py` makes draft tokens from a sequence's own text.
"""
