"""Hotseat in a Kubernetes cluster. Each package imports only those before it.

`runtime` has what any controller needs. `objects` has Hotseat's labels and settings, and the caches of its
objects. `gpu_access` reserves GPUs, and is the controllers' `GpuProvider`. `pods` runs engines, and is their
`Runtime`. `doctor` checks a cluster. `programs` puts these together: start with `programs/operator.py`.
"""
