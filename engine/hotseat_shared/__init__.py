"""Code that both the engine and the operator use. It imports neither.

The front and the gateway share `http/` and `tracing.py`. Every server uses `logs.py` and `output.py`. The
other modules stand alone: `sizes.py`, `backoff.py`, `stored.py`, and those in `linux/`. What the two sides
say to each other is in `hotseat_engine.contract`.
"""
