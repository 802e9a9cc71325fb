"""Keeps the ranks of a replica with several GPUs in step."""
