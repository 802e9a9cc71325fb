"""The arena, its host and CUDA back ends, and the weight image that fills it.

Read `arena.py` first, then its back ends `host.py` and `cuda.py`. `image.py` has the forms of the weight
image, and `weight_store.py` chooses one for a GPU. `transfers.py` has a step's small copies.
"""
