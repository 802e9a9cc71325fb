"""Triton kernels, each beside its plain-torch twin.

`fused.FUSED` and `twins.TWINS` offer the same operations. Only the first imports Triton.
"""
