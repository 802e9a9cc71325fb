"""The operations that a model is built from, with the layout of their operands. No back end is known here.

Read `kernels.py` first, which lists them all. The other files define them, one kind of layer in each.
"""
