"""One endpoint for all models. It keeps no state of its own, and carries a request past a lost replica.

`server.py` puts it together. A request passes `cors.py`, `record.py`, `errors.py` and `keys.py`. Then
`relay.py` reads its model's name with `body.py`. `dispatch.py` finds that model in `directory.py`, and passes
the request to the replica that `balancer.py` chooses, over `connections.py`. `stream.py` copies a stream
back, and `lines.py` a long list of embeddings. All that the gateway knows of an API is its entry in
`hotseat_shared/routes.py`.

`balancer.py` knows a request's conversation from `conversation.py`. `model_ports.py` serves the models' own
Services.

`stored/` has the routes of what is in the store, and `batches/` runs batches from there.

`accounts/` holds each key to its limits, and counts what it uses. `views.py`, `usage.py`, `metrics.py`,
`timeline.py` and `page/` are the read-only routes. `shutdown.py` drains a gateway Pod.
"""
