"""Compares a kernel with its reference."""
