"""Unquantized matrices, in the type of the model's activations. Read `spec.py`, then `method.py`."""
