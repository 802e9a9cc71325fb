"""Code that both the engine and the operator use. It imports neither.

The front and the gateway share `routes.py`, `refusal.py`, `error_formats.py`, `events.py`, `limits.py`,
`bodies.py`, `sockets.py`, `cors.py`, `model_cards.py` and `tracing.py`. Every server uses `logs.py` and
`output.py`. The other modules stand alone: `sizes.py`, `backoff.py`, `stored.py`, and the Linux calls in
`host.py`, `host_memory.py`, `lineage.py` and `memory_file.py`. What the two sides say to each other is in
`hotseat_engine.contract`.
"""
