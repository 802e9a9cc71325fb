"""BERT and its like, whose tokens attend in both directions. Read `spec.py`, then `layer.py`."""
