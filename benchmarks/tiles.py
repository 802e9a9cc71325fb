"""Times each kernel's possible tiles on a GPU, at the selftest's shapes, replayed from a graph."""

import contextlib
import itertools
import multiprocessing
import os
import sys
from functools import partial
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources, PTXASError
from triton.testing import do_bench_cudagraph

from hotseat_engine.selftest.loads import Loads, Sizes
from hotseat_kernels import tiles
from hotseat_kernels.fused import FUSED
from hotseat_kernels.tiles import Tiles

SIZES, SHOWN = Sizes(), 5


def choices(*sides):
    return [Tiles(*each) for each in itertools.product(*sides)]


def sweeps(sizes):
    """Each is a function of `tiles`, the choices for it, and the loads to time them on."""
    loads = Loads(sizes, torch.bfloat16, torch.device("cuda"))
    for model, heads in sizes.heads.items():
        attention, small = partial(loads.attention, model, heads), heads.size <= 128
        keys = (32, 64, 128) if small else (16, 32, 64)
        rows = (64, 128) if heads.size <= 256 else (16, 32, 64)
        yield "prefill", choices(rows, keys, (4, 8), (2, 3)), [partial(attention, 1, sizes.tokens)]
        both = [partial(attention, count, 1) for count in (sizes.sequences, 1)]
        yield "decode", choices([16], keys, (2, 4) if small else (4, 8), (2, 3)), both
    both = [partial(loads.experts, "Qwen3-Next", count) for count in (sizes.tokens, sizes.sequences)]
    yield "experts", choices((32, 64, 128), (64, 128), (4, 8), (3,)), both
    both = [
        partial(loads.delta_rule, "Qwen3-Next", *step) for step in ((1, sizes.tokens), (sizes.sequences, 1))
    ]
    yield "delta_rule", choices((4, 8, 16), [1], (1, 2), (1, 3)), both


def choosing(function, choice):
    return mock.patch.object(tiles, function, lambda *_: choice)


def compile_some(first, step):
    """Fills Triton's cache."""
    every = [(function, each, loads[0]) for function, some, loads in sweeps(Sizes(16, 1)) for each in some]
    for function, choice, load in every[first::step]:
        with choosing(function, choice), contextlib.suppress(OutOfResources, PTXASError):
            load().run(FUSED)


def main():
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        pool.starmap(compile_some, [(core, cores) for core in range(cores)])
    print(f"{torch.cuda.get_device_name()}: microseconds for each load. All choices are on standard error.")
    for function, some, makers in sweeps(SIZES):
        loads, times = [make() for make in makers], {}
        # They are timed on another stream.
        torch.cuda.synchronize()
        for choice in some:
            with choosing(function, choice), contextlib.suppress(OutOfResources, PTXASError):
                runs = (partial(load.run, FUSED) for load in loads)
                times[choice] = [round(1e3 * do_bench_cudagraph(run, rep=2)) for run in runs]
        print(function, loads[0].name, *(f"{tuple(each)} {times[each]}" for each in times), file=sys.stderr)
        best = sorted(times, key=times.get)[:SHOWN]
        print(f"{function}, {loads[0].name}:", "; ".join(f"{tuple(each)} {times[each]}" for each in best))


if __name__ == "__main__":
    main()
