"""Turns logits into tokens, without waiting for the device.

Read `pipeline.py` first. It calls `sampler.py`, which has `adjustments.py` apply each request's
`logits_processor.py`, and then `logprobs.py`.
"""
