"""OpenAI's chat completions and text completions, and its list of models.

`protocol.py` and `conversation.py` declare the request bodies. `parser.py` makes a neutral request of one,
and `encoder.py` writes the response. `models.py` has the routes under /v1/models.
"""
