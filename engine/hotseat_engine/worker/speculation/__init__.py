"""Speculative decoding: makes draft tokens, and verifies them.

`speculator.py` is what the loop calls, on rank 0. `drafter.py` runs a draft model, on every rank.
"""
