"""OpenAI's chat completions, text completions and embeddings, and its list of models.

`protocol.py` and `conversation.py` declare the request bodies, and `other_fields.py` judges the fields that
they lack. `parser.py` makes a neutral request of a body, and `encoder.py` writes the response.
`embeddings.py` does all three for /v1/embeddings, and `models.py` has the routes under /v1/models.
"""
