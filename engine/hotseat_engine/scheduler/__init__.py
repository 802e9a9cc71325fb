"""Chooses each step's tokens, and keeps track of their KV blocks. It owns no tensors."""
