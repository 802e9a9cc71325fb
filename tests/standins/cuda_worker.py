"""Puts the real worker processes of an engine on the stand-in GPU, with gloo in NCCL's place.

The saboteur installs it in the spawner, where `environment` asks for that.
"""

import contextlib
import os

from tests.sabotage import SABOTEUR
from tests.standins import libcuda


def environment(folder, sabotage, capability=90):
    libcuda.build(folder)
    return sabotage.environment | {
        "STANDIN_CUDA": "1",
        "STANDIN_CAPABILITY": str(capability),
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join([sabotage.environment["PYTHONPATH"], str(SABOTEUR.parents[2])]),
    }


def install(before):
    """`before(when, owner, name)` lets planned faults strike at a function."""
    # A capture imports it, which each worker would otherwise do anew.
    import torch._dynamo  # noqa: F401
    import torch.distributed as dist
    from cuda.bindings import driver

    from hotseat_engine.memory.image import PinnedImage
    from hotseat_engine.worker import ranks
    from hotseat_engine.worker.devices import gpu
    from hotseat_engine.worker.execution import warmup
    from hotseat_engine.worker.execution.graphs import PaddedStep
    from hotseat_kernels.checks.trials import Trials
    from tests.standins import interpreter  # noqa: F401
    from tests.standins.cuda_runtime import Graph, Runtime, cuda_runtime

    run_rank, stack = ranks.run_rank, contextlib.ExitStack()

    def run_on_the_stand_in(*arguments):
        stack.enter_context(cuda_runtime())
        run_rank(*arguments)

    ranks.run_rank, dist.new_group = run_on_the_stand_in, lambda **_: dist.group.WORLD
    before("connect", dist, "all_reduce")
    before("pin", driver, "cuMemHostRegister")
    before("copy", PinnedImage, "copy")
    before("trial", Trials, "attention")
    before("eager pass", PaddedStep, "compute")
    before("capture", Runtime, "capture")
    before("replay", Graph, "replay")
    before("rehearsal", warmup, "sample_rows")
    before("meter", gpu, "held_bytes")
