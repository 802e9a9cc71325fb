"""Chooses each step's tokens, and keeps track of their KV blocks. It owns no tensors.

Read `batch.py` for what a step takes and gives, `sequence.py` for a request's state, and then `scheduler.py`.
`fair_queue.py` orders the requests that wait, and `preemption.py` says which running ones give way to them.
Below that, `kv_cache.py` gives each sequence its blocks, and `prefix_cache.py` finds those that are cached.
They come from `block_pool.py`, which spills into `offload.py`. `adapter_slots.py` gives a sequence a slot for
its LoRA adapter, `encoder_cache.py` the features of its images, and `ngram.py` drafts from its own text.
A model that embeds or reranks needs only the fair queue: `text_queue.py` is its scheduler.
"""
