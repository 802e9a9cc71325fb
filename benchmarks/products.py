"""The CPU's chosen product, beside each of ours, and beside torch's with weights that are already in float32.

The candidates take turns in a random order, and each one's median counts. Weights come from memory.
"""

import argparse
import itertools
import random
import time
from statistics import median

import hotseat_engine.worker  # noqa: F401 - torch's threads must wait for work as they do in a worker

# isort: split
import torch

from hotseat_kernels.cpu import host
from hotseat_kernels.cpu.products.linear import candidates, linear

# Outputs and inputs: SmolLM2-135M's matrices, and one of a model of 1B.
SHAPES = ((576, 576), (3072, 576), (576, 1536), (2048, 2048))
ROWS = (1, 2, 4, 8, 16, 22, 40, 100, 512, 1000)
TORCH = "torch, float32"


def ours(weight):
    return {name: each for name, each in candidates(weight.dtype, weight).items() if "torch" not in name}


def rates(count, weights, floats, seconds):
    """Each candidate's GFLOP/s. `weights` and `floats` yield copies of one matrix, in the two types."""
    rows, width = next(weights).shape
    x = torch.randn(count, width).to(next(weights).dtype)
    calls = {
        "chosen": (linear, x, weights),
        **{name: (product, x, weights) for name, product in ours(next(weights)).items()},
        TORCH: (torch.nn.functional.linear, x.float(), floats),
    }
    times, end = {name: [] for name in calls}, time.perf_counter() + seconds
    while len(times[TORCH]) < 12 or time.perf_counter() < end:
        for name in random.sample(list(calls), len(calls)):
            product, inputs, copies = calls[name]
            # The first call wakes its threads, and lets those of the candidate before fall asleep.
            product(inputs[:16], next(copies))
            weight, began = next(copies), time.perf_counter()
            product(inputs, weight)
            times[name].append(time.perf_counter() - began)
    return {name: 2 * count * rows * width / median(own) / 1e9 for name, own in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each line")
    parser.add_argument("--cached", action="store_true", help="use one copy, which stays in the caches")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    print(f"{host.NAME}: {host.REGISTERS} registers of {host.LANES} lanes, and {given.threads} threads")
    names = ", ".join(ours(torch.empty(SHAPES[0], dtype=getattr(torch, given.dtype))))
    print(f"outputs inputs rows  GFLOP/s: chosen, {names}, {TORCH}; chosen over the best")
    ratios = []
    for shape in SHAPES:
        weight = torch.randn(shape)
        count = 1 if given.cached else 2**26 // weight.numel()
        weights, floats = (
            itertools.cycle([weight.to(dtype, copy=True) for _ in range(count)])
            for dtype in (getattr(torch, given.dtype), torch.float32)
        )
        for rows in ROWS:
            chosen, *others = rates(rows, weights, floats, given.seconds).values()
            ratios.append(chosen / max(others))
            figures = "".join(f"{rate:7.1f}" for rate in (chosen, *others))
            print(f"{shape[0]:7}{shape[1]:7}{rows:5}{figures}{ratios[-1]:7.2f}", flush=True)
    print(f"chosen over the best: {median(ratios):.2f} at the median, and {min(ratios):.2f} at least")


if __name__ == "__main__":
    main()
