"""Kernels that LLVM compiles for the CPU at hand, because torch's many small ones are slow in bfloat16.

As with Triton, a kernel is a Python function that runs once for each set of constants, and emits code.
Read `gate.py` for a short example. `language.py` is what kernels are written in, `launch.py` compiles one
through `compiler.py` and runs it on `thread_pool.py`, and `kernels.py` names the whole set. Tiles follow from
`host.py`, and `choice.py` times ours against torch's. `replay.py` makes a step's calls without Python.
"""
