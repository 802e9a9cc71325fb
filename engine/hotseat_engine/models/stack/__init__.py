"""A model's stack of layers. A layer joins a mixer and a feed-forward to the residual stream.

`spec.py` has the kinds of layer. `stack.py` runs them in order. `pre_norm.py` is the layer that most families
have, and `gemma.py` has those with more norms. `packed.py` runs them without KV, for a pooling model.
"""
