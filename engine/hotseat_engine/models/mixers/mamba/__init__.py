"""Mamba-2, a selective state space model. Read `spec.py`, then `layer.py`."""
