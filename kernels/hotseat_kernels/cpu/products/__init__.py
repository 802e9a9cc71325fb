"""Matrix products. `linear.py` chooses among torch's and two of ours, which read weights where they lie.

`dots.py` is for few rows of inputs, and `outer.py` for many. `quantized.py` gives both of them codes to read.
"""
