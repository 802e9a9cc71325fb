"""Grouped-query attention over paged KV. Read `spec.py`, then `layer.py`."""
