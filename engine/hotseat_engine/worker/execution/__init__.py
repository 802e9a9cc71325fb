"""Runs the model on a step's chunks, eagerly or as CUDA graphs, and warms that up.

A step enters at `model.py`. `inputs.py` packs its chunks, and `graphs.py` replays it if it is short.
For that it is padded to one of the sizes in `shapes.py`. On the CPU, `replays.py` replays decodes.
At a load, `warmup.py` runs the trials of `kernel_checks.py`, and `fallback.py` reports a failed path.
`copy_rate.py` learns how fast the weights reach the device. `features.py` runs a vision tower.
A pooling model's step enters at `pooling.py`. Both kinds of model pause and wake in `device_model.py`.
"""
