"""The HTTP server, and the way of a request through it.

`server.py` runs the process and `app.py` lists the routes. A request passes `conventions.py`,
`records.py` and `admission.py`. Then `generation.py` has its whole life in one function, and
`responses.py` sends the result, through `failover.py` if it is a stream. `pooling.py` is the life of a
request to embed or rerank, and `line_response.py` sends a long list of embeddings.
"""
