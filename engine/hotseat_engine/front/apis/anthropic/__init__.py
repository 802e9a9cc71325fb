"""Anthropic's Messages API.

`protocol.py` declares the request bodies. `parser.py` makes a neutral request of one, and `encoder.py` writes
the response. `count_tokens.py` is the route that only counts a prompt.
"""
