"""The process that holds device memory and runs the model."""

import os

# By default an idle OpenMP thread spins for milliseconds, on the very core that a neighbouring worker, or
# its own partner, is waiting for. libgomp reads this once, when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
