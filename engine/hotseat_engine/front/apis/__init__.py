"""A parser and an encoder for each wire format."""
