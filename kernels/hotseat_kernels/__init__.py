"""Triton kernels, each beside its plain-torch twin.

`fused.TRITON`, `cpu.compiled.COMPILED` and `twins.REFERENCE` offer the same operations. The last needs only torch.
"""
