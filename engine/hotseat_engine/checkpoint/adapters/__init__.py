"""Reads a LoRA adapter. Start at `inspect.py`, which fits it to a model."""
