"""The torch building blocks that mixers, feed-forwards and stacks share.

`builder.py` makes them from views of the arena, so they own no memory. `step.py` holds the inputs of one
forward pass, `norm.py` the norms, and `linear.py` the embedding and the head. `adapted.py` adds LoRA
adapters to the linear layers. `packed.py` holds the inputs of a pooling model's step.
"""
