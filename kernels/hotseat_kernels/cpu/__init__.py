"""Kernels that LLVM compiles for the CPU at hand, because torch's are slow in bfloat16 and many in number.

As with Triton, a kernel is a Python function that runs once for each set of constants, and leaves code.
`language` has its words, and `launch` runs it on the `team`'s threads. `compiled.COMPILED` is the whole set.
"""
