"""What the front and the gateway must agree on, as both serve the models' routes.

`routes.py` lists those, and `model_cards.py` answers /v1/models. `sockets.py`, `cors.py`, `limits.py` and
`bodies.py` let a request in. `events.py` writes a stream, and `error_formats.py` a `refusal.py`.
"""
