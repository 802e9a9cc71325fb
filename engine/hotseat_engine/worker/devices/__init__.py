"""The CPU and CUDA devices, behind one interface.

Read `interface.py`, and then `cpu.py` or `gpu.py`. `object_cache.py` keeps the CPU's kernels, `meter.py`
measures a process's GPU memory, and `faults.py` classifies its errors. `probe.py` and `toolchain.py` are
small programs that describe the machine.
"""
