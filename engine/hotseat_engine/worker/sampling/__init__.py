"""Turns logits into tokens.

Read `pipeline.py` first. It applies each request's `logits_processor.py`, and then calls `sampler.py`.
"""
