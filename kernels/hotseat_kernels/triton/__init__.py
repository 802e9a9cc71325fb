"""The Triton kernels, which a GPU serves with."""
