"""Whose turn it is on a GPU, and how many bytes each replica gets."""
