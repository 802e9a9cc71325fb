"""What follows a layer's mixer: a gated MLP, a mixture of experts, or both.

Read `spec.py`, then `layer.py` and `router.py`.
"""
