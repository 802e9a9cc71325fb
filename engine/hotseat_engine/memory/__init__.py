"""The arena, its host and CUDA back ends, and the weight image that fills it.

Read `arena.py` first, then its back ends `host.py` and `cuda.py`. `image_file.py` writes the weight image,
`image.py` has the ways to copy it into the arena, and `weight_store.py` chooses one for a GPU. `kv_pool.py`
pins the host memory for a GPU's KV, and `transfers.py` has a step's small copies.
"""
