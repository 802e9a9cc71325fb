"""Carries a request to a replica of its model, and the response back.

`handler.py` reads a client's request, and its model's name with `body.py`. `dispatch.py` passes it, over
`connections.py`, to the replica that `balancer.py` chooses for its `conversation.py`. `stream.py` copies a
stream back, and `lines.py` a long list of embeddings. All that they know of an API is its entry in
`hotseat_shared/http/routes.py`.
"""
