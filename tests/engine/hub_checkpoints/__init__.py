"""Checkpoints that people deploy, as their configs and their tensors' names, types and shapes.

`releases.py` lists them, `tensors.py` has each family's tensors, and `schemes.py` what quantizers make of
those. None of it comes from the engine, so a test can hold the engine to it.
"""
