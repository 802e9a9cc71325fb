"""What makes an embedding or a score of a text's final hidden states. Read `spec.py`, then `layer.py`."""
