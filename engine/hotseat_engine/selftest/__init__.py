"""`hotseat-engine selftest`: checks and times a device with a random model, and downloads nothing.

`report.py` runs the parts in order: `kernel_rows.py` times each kernel on the work in `loads.py`, `checks.py`
runs a model from `random_model.py`, and `swap.py` swaps it with a `neighbour.py`. They measure with
`gauges.py`, and yield the rows of `table.py`.
"""

from hotseat_engine.selftest.report import selftest

__all__ = ["selftest"]
