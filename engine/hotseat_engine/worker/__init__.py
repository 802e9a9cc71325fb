"""The process that holds device memory and runs the model.

`__main__.py` forks a worker for each rank, and `ranks.py` is that worker's life. To follow a request or a
swap, start at `loop.py`, where `WorkerLoop.step` is schedule, run, record. Then read `runner.py`, which owns
the tensors, `execution/` for the forward pass, and `sampling/` for the tokens. `speculation/`, `distributed/`
and `devices/` add draft tokens, several GPUs, and what differs between the CPU and CUDA.
A model that embeds or reranks has `pooling_loop.py` and `pooling_runner.py` in place of those first two. Both
loops obey messages through `base_loop.py`, and both runners load, pause and wake through `base_runner.py`.
`pacing.py` and `budget.py` limit a step's size, by time and by memory. `tower_steps.py` runs images.
Before any worker, `image_writer.py` makes the weight image in a process of its own.
"""

import os

# By default an idle OpenMP thread spins for milliseconds, on the very core that a neighbouring worker, or
# its own partner, is waiting for. libgomp reads this once, when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
