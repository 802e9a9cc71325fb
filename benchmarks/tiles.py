"""Times each kernel's possible tiles on a GPU, at the selftest's shapes, replayed from a graph."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from triton.errors import TritonError
from triton.testing import do_bench_cudagraph

from hotseat_engine.selftest.kernel_rows import Ceilings
from hotseat_engine.selftest.loads import Loads, Sizes
from hotseat_engine.worker.execution.fallback import cause_of
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.kernels import TRITON
from hotseat_kernels.triton.tiles import Tiles

SIZES, SHOWN = Sizes(), 5
DTYPE, DEVICE = torch.bfloat16, torch.device("cuda")
# A process that compiles holds a context, and the weights of 512 experts.
COMPILER_BYTES = 6 * 2**30


def choices(*sides):
    return [Tiles(*each) for each in itertools.product(*sides)]


def sweeps(sizes):
    """Each is a function of `tiles`, the choices for it, and the loads to time them on."""
    loads = Loads(sizes, DTYPE, DEVICE)
    for model, heads in sizes.heads.items():
        attention, small = partial(loads.attention, model, heads), heads.size <= 128
        keys = (32, 64, 128) if small else (16, 32, 64)
        rows = (64, 128) if heads.size <= 256 else (16, 32, 64)
        yield "prefill", choices(rows, keys, (4, 8), (2, 3)), [partial(attention, 1, sizes.tokens)]
        both = [partial(attention, count, 1) for count in (sizes.sequences, 1)]
        yield "decode", choices([16], keys, (2, 4) if small else (4, 8), (2, 3)), both
    for model, (heads, sequences) in sizes.packed.items():
        load = partial(loads.packed_attention, model, heads, sequences)
        yield "packed", choices((64, 128), (32, 64, 128), (4, 8), (3,)), [load]
    both = [partial(loads.experts, "Qwen3-Next", count) for count in (sizes.tokens, sizes.sequences)]
    yield "experts", choices((32, 64, 128), (64, 128), (4, 8), (3,)), both
    both = [
        partial(loads.delta_rule, "Qwen3-Next", *step) for step in ((1, sizes.tokens), (sizes.sequences, 1))
    ]
    yield "delta_rule", choices((4, 8, 16), [1], (1, 2), (1, 3)), both
    for scheme in ("fp8 blocks", "AWQ"):
        for tokens, rows in ((1, [8]), (sizes.tokens, (64, 128))):
            load = partial(loads.quantized, f"{scheme}, {tokens} tokens", tokens, scheme)
            yield "quantized", choices(rows, (64, 128), (4, 8), (3, 4)), [load]


@contextlib.contextmanager
def choosing(function, choice):
    """A choice that does not fit this GPU, or that Triton cannot compile, ends the block."""
    with mock.patch.object(tiles, function, lambda *_: choice):
        try:
            yield
        except (TritonError, RuntimeError) as error:
            print(f"{function} {tuple(choice)} is left out: {cause_of(error)}", file=sys.stderr)


def compile_some(first, step, count):
    """Fills Triton's cache."""
    chosen = itertools.islice(sweeps(Sizes(16, 1)), count)
    every = [(function, each, loads[0]) for function, some, loads in chosen for each in some]
    for function, choice, load in every[first::step]:
        with choosing(function, choice):
            load().run(TRITON)


def compile_all(count):
    processes = max(min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // COMPILER_BYTES), 1)
    # Unlike multiprocessing's own pool, this one does not wait for ever for a process that has crashed.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(compile_some, step=processes, count=count), range(processes)))


def timed(function, some, loads, ceilings):
    """The seconds of each load: at its floor, with the tile in use, and with each choice, fastest first."""

    def seconds():
        return [do_bench_cudagraph(partial(load.run, TRITON), rep=2) / 1e3 for load in loads]

    # They are timed on another stream.
    torch.cuda.synchronize()
    in_use, times = seconds(), {}
    for choice in some:
        with choosing(function, choice):
            times[choice] = seconds()
    return {
        "kernel": function,
        "shape": loads[0].name,
        "floorSeconds": [ceilings.floor(load) for load in loads],
        "inUseSeconds": in_use,
        "choices": [each._asdict() | {"seconds": times[each]} for each in sorted(times, key=times.get)],
    }


def line(sweep, most=None):
    def shown(seconds):
        return [round(1e6 * each) for each in seconds]

    cells = [f"floor {shown(sweep['floorSeconds'])}", f"in use {shown(sweep['inUseSeconds'])}"]
    for choice in sweep["choices"][:most]:
        cells.append(f"{tuple(choice[side] for side in Tiles._fields)} {shown(choice['seconds'])}")
    return f"{sweep['kernel']}, {sweep['shape']}: {'; '.join(cells)}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the attention of the first model")
    parser.add_argument("--json", type=Path, help="also write the times to this file, as they come")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    count, done = 2 if given.quick else None, []
    compile_all(count)
    ceilings = Ceilings.of(SIZES, DTYPE, DEVICE)
    print(f"{torch.cuda.get_device_name()}: microseconds for each load. All choices are on standard error.")
    for function, some, makers in itertools.islice(sweeps(SIZES), count):
        done.append(timed(function, some, [make() for make in makers], ceilings))
        print(line(done[-1]), file=sys.stderr)
        print(line(done[-1], SHOWN))
        if given.json:
            given.json.with_suffix(".draft").write_text(json.dumps(done))
            given.json.with_suffix(".draft").replace(given.json)


if __name__ == "__main__":
    main()
