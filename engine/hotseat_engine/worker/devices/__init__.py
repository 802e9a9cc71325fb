"""The CPU and CUDA devices, behind one interface."""
