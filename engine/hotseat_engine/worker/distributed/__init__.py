"""Keeps the ranks of a replica with several GPUs in step.

The ranks meet and exchange small values in `peers.py`. `broadcast.py` carries rank 0's calls to the others,
and `collectives.py` sums and gathers tensors inside the model.
"""
