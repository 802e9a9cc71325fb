"""Quantized matrices. Many ways to store one in a checkpoint become the few that the kernels take.

`storage.py` describes a matrix in the checkpoint, and `spec.py` a rank's part of it in the image. `reader.py`
turns the one into the other, and `method.py` multiplies by the result. The first two need no torch.
"""
