"""Reads a model that embeds or reranks. Start at `task.py`, which tells it from one that generates."""
