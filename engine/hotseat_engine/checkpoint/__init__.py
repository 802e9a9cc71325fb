"""Finds a model's files, on the hub or in a folder, and reads what they say of it. Needs no torch."""
