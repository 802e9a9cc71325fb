"""Triton kernels, each beside its plain-torch twin.

`fused.FUSED`, `cpu.compiled.COMPILED` and `twins.TWINS` offer the same operations. The last needs only torch.
"""
