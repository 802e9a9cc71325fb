"""Describes a model, sizes it, loads its weights, and runs its forward pass.

Each part of a model has two halves. Its *spec* is plain numbers and names, and imports no torch, so the front
can size a model from its headers and send the spec to a worker. Its *layer* does the arithmetic. A spec
names its layer in `implementation`, as a string that only a worker resolves.

The specs, in reading order:

- `families/` turn a transformers config into a `ModelSpec` (`spec.py`), with the checkpoint's names.
- `stack/`, `mixers/` and `feed_forward/` each list their weights through a `Scope` (`scope.py`).
- `towers/` are the vision towers, which turn images into embeddings.
- `encoders/` is BERT and its like, and `heads/` makes an embedding or a score of a text's hidden states.
- `formats/` say how a linear layer's matrix is stored and multiplied.
- `layout.py` places the weights in the image, and `block_plan.py` places the caches in a block.
- `sharding.py` divides a model among ranks, and `footprint.py` estimates its memory.

In a worker, `weights.py` reads a checkpoint into the image, and `decoder.py` is the forward pass. That of
a model that embeds or reranks is `pooling_model.py`.
"""
