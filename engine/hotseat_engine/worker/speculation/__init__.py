"""Speculative decoding: makes draft tokens, and verifies them."""
