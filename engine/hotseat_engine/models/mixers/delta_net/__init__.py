"""Gated DeltaNet, a linear attention with a recurrent state. Read `spec.py`, then `layer.py`."""
