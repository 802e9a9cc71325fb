"""The sweeps of `benchmarks/tiles.py`, as far as they go without a GPU."""

import inspect
from dataclasses import replace
from unittest import mock

import torch

from benchmarks import tiles as benchmark
from hotseat_kernels.triton import tiles
from tests.engine.test_selftest import LEAST
from tests.standins.launches import specializations


def test_every_function_that_chooses_a_tile_is_swept_on_loads_that_take_its_tile():
    sizes, swept = replace(LEAST.kernels, tokens=128, expert_hidden=32, expert_inner=32), set()
    with mock.patch.object(benchmark, "DEVICE", torch.device("cpu")), specializations():
        for function, choices, makers in benchmark.sweeps(sizes):
            tile = benchmark.in_use(function, makers[0]())
            assert all(bool(choice.depth) == bool(tile.depth) for choice in choices)
            swept.add(function)
    functions = inspect.getmembers(tiles, inspect.isfunction)
    assert swept == {name for name, each in functions if each.__annotations__.get("return") is tiles.Tiles}
