"""Attention. `paged.py` and `packed.py` choose between torch's and ours.

`tokens.py` takes one token at a time, and `runs.py` takes a run of queries that share their keys.
"""
