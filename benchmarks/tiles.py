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
from hotseat_engine.selftest.loads import Load, Loads, Sizes
from hotseat_engine.worker.execution.fallback import cause_of
from hotseat_kernels.interface.sampling import Draws
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.kernels import TRITON
from hotseat_kernels.triton.tiles import Tiles

SIZES, SHOWN = Sizes(), 5
# These sizes compile the same kernels as `SIZES`, in little memory.
SMALL = Sizes(tokens=128, sequences=1)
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
    model, heads = next(iter(sizes.heads.items()))
    drafting = partial(loads.attention, f"{model}, 7 drafts", heads, sizes.sequences, 8)
    yield "decode", choices((16, 32, 64), (32, 64), (4, 8), (2, 3)), [drafting]
    for model, (heads, sequences) in sizes.packed.items():
        load = partial(loads.packed_attention, model, heads, sequences)
        yield "packed", choices((64, 128), (32, 64, 128), (4, 8), (3,)), [load]
    yield from products(loads, sizes)
    decodes = partial(loads.delta_rule, "Qwen3-Next", sizes.sequences, 1)
    yield "delta_rule", choices((4, 8, 16), [1], (1, 2), (1, 3)), [decodes]
    both = [
        partial(loads.delta_rule, "Qwen3-Next, then Granite 4", 1, sizes.tokens),
        partial(loads.selective_scan, "Granite 4", 1, sizes.tokens),
    ]
    yield "chunks", choices((16, 32, 64), (32, 64), (2, 4), (2, 3)), both
    both = [partial(top_p, count) for count in (sizes.sequences, 1)]
    yield "sampling", choices([1], (2048, 4096, 8192), (4, 8, 16), [1]), both


def top_p(rows, vocab=128256):
    logits = 3 * torch.randn(rows, vocab, dtype=DTYPE, device=DEVICE)
    params = torch.tensor([(0.6, 0.0, vocab, 0.9)] * rows, dtype=torch.float64, device=DEVICE)
    draws = Draws(params, torch.arange(rows, device=DEVICE), cut=True)
    return Load("Llama 3, top-p", lambda kernels: [kernels.sample(logits, draws)], logits.nbytes)


def products(loads, sizes):
    """A sweep for each range of tokens that has a tile of its own."""
    few, some, many = (sizes.sequences, 1), (sizes.tokens // 2,), (sizes.tokens,)
    for scheme, counts, sides in (
        (None, few, ([16], (32, 64, 128), [4], (3, 5), (128, 256))),
        (None, some, ((32, 64), (64, 128, 256), [4], (3, 4), [64])),
        (None, many, ((64, 128), (128, 256), (4, 8), (3, 4), [64])),
        ("MXFP4", few, ((8, 16), (64, 128), [4], [3], (128, 256))),
        ("MXFP4", some, ((32, 64), (64, 128), [4], [3], (64, 128))),
        ("MXFP4", many, ((64, 128), [128], (4, 8), [3], (32, 64))),
    ):
        name = f"Qwen3-Next in {scheme or 'bfloat16'}, {' and '.join(map(str, counts))} tokens"
        makers = [partial(loads.experts, name, count, scheme) for count in counts]
        yield "quantized_experts" if scheme else "experts", choices(*sides), makers
    for scheme in ("fp8 blocks", "AWQ"):
        for tokens, sides in (
            (1, ([8], (64, 128), [4], (3, 4), (128, 256))),
            (32, ([32], (64, 128), [4], [3], (64, 128))),
            (64, ([64], (64, 128), [4], [3], (64, 128))),
            (sizes.tokens, ((128, 256), [128], (4, 8), (3, 4), (32, 64))),
        ):
            load = partial(loads.quantized, f"{scheme}, {tokens} tokens", tokens, scheme)
            yield "quantized", choices(*sides), [load]


def selected(sizes, functions, quick):
    named = (sweep for sweep in sweeps(sizes) if not functions or sweep[0] in functions)
    return list(itertools.islice(named, 2 if quick else None))


def in_use(function, load):
    """The tile that the load takes today. A load that takes none could not tell the choices apart."""
    choose, taken = getattr(tiles, function), []

    def noted(*arguments):
        taken.append(choose(*arguments))
        return taken[-1]

    with mock.patch.object(tiles, function, noted):
        load.run(TRITON)
    return taken[-1]


@contextlib.contextmanager
def choosing(function, choice):
    """A choice that does not fit this GPU, or that Triton cannot compile, ends the block."""
    with mock.patch.object(tiles, function, lambda *_: choice):
        try:
            yield
        except (TritonError, RuntimeError) as error:
            print(f"{function} {tuple(choice)} is left out: {cause_of(error)}", file=sys.stderr)


def compile_some(first, step, selection):
    """Fills Triton's cache."""
    chosen = selected(SMALL, *selection)
    every = [(function, each, loads[0]) for function, some, loads in chosen for each in some]
    for function, choice, load in every[first::step]:
        with choosing(function, choice):
            load().run(TRITON)


def compile_all(selection):
    processes = max(min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // COMPILER_BYTES), 1)
    # Unlike multiprocessing's own pool, this one does not wait for ever for a process that has crashed.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(compile_some, step=processes, selection=selection), range(processes)))


def timed(function, some, loads, ceilings):
    """The seconds of each load: at its floor, with the tile in use, and with each choice, fastest first."""

    def seconds():
        return [do_bench_cudagraph(partial(load.run, TRITON), rep=2) / 1e3 for load in loads]

    tile = in_use(function, loads[0])
    # The graphs are timed on another stream, so this one's work must end first.
    torch.cuda.synchronize()
    today, times = seconds(), {}
    for choice in some:
        with choosing(function, choice):
            times[choice] = seconds()
    return {
        "kernel": function,
        "shape": loads[0].name,
        "floorSeconds": [ceilings.floor(load) for load in loads],
        "inUse": tile._asdict(),
        "inUseSeconds": today,
        "choices": [each._asdict() | {"seconds": times[each]} for each in sorted(times, key=times.get)],
    }


def line(sweep, most=None):
    def shown(seconds):
        return [round(1e6 * each) for each in seconds]

    def written(tile):
        return f"Tiles{tuple(tile[side] for side in Tiles._fields if tile[side])}"

    cells = [f"floor {shown(sweep['floorSeconds'])}"]
    cells.append(f"in use {written(sweep['inUse'])} {shown(sweep['inUseSeconds'])}")
    cells += [f"{written(choice)} {shown(choice['seconds'])}" for choice in sweep["choices"][:most]]
    return f"{sweep['kernel']}, {sweep['shape']}: {'; '.join(cells)}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("functions", nargs="*", help="functions of triton/tiles.py; by default all")
    parser.add_argument("--quick", action="store_true", help="only the first two sweeps")
    parser.add_argument("--json", type=Path, help="also write the times to this file, as they come")
    given = parser.parse_args()
    known = dict.fromkeys(function for function, _, _ in sweeps(SIZES))
    if unknown := [function for function in given.functions if function not in known]:
        parser.error(f"{unknown[0]} has no sweep. Choose from {', '.join(known)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    selection, done = (given.functions, given.quick), []
    compile_all(selection)
    ceilings = Ceilings.of(SIZES, DTYPE, DEVICE)
    print(f"{torch.cuda.get_device_name()}: microseconds for each load. All choices are on standard error.")
    for function, some, makers in selected(SIZES, *selection):
        done.append(timed(function, some, [make() for make in makers], ceilings))
        print(line(done[-1]), file=sys.stderr)
        print(line(done[-1], SHOWN))
        if given.json:
            given.json.with_suffix(".draft").write_text(json.dumps(done))
            given.json.with_suffix(".draft").replace(given.json)


if __name__ == "__main__":
    main()
