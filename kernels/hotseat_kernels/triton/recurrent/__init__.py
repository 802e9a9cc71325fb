"""The kernels of a layer with a recurrent state, in their order: `convolution`, `scan` and `gated_norm`.

`scan.py` takes decodes and drafts token by token, and hands prefills to `chunks.py`. Each sequence's own
length chooses between the two, on the device, so its result does not depend on the rest of the step.
"""
