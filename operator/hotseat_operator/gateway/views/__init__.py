"""The read-only routes: `overview.py` for models and GPUs, `usage.py`, `metrics.py` and `page/`."""
