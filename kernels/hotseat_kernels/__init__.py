"""Triton kernels, each beside its plain-torch twin.

`triton/`, `cpu/` and `reference/` offer the same operations. The last needs only torch.
"""
