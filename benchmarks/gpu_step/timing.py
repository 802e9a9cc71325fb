"""Times layers and the sampler on a GPU."""

import statistics

import torch
from msgspec.structs import replace
from triton.testing import do_bench_cudagraph

from benchmarks.gpu_step.steps import kinds_of, layer_by_layer, loaded
from hotseat_engine.selftest.gauges import REPEATS
from hotseat_engine.selftest.random_model import random_parts

# The GPU spins for this many cycles, about 0.1 s, while the host launches the work that is timed.
_HEAD_START = 200_000_000


def layer_seconds(spec, batch, device):
    """The time of each kind of layer, replayed from a graph. Only one layer of each kind has to fit."""
    spec = replace(spec, layers=kinds_of(spec))
    model, chunks = loaded(spec, batch, device)
    for offset, part in random_parts(spec):
        model.arena.memory[offset : offset + len(part)].copy_(part)

    def seconds(run):
        # What layers share is made here, and not in the capture.
        run()
        torch.cuda.synchronize()
        return do_bench_cudagraph(run, rep=5) / 1e3

    return dict(zip(spec.layers, layer_by_layer(model, chunks, seconds), strict=True))


def queued_seconds(run):
    """The GPU's own time for work that no graph can hold."""
    times = []
    for _ in range(1 + REPEATS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)
        start.record()
        run()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return statistics.median(times[1:])
