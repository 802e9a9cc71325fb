"""Stands between the engine and Triton: to compile launches without a GPU, or to look at a capture."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, KernelInterface


def diverted(launch):
    """Every `kernel[grid](*arguments, **options)` becomes `launch(kernel, grid, arguments, options)`."""
    return mock.patch.object(
        KernelInterface,
        "__getitem__",
        lambda kernel, grid: lambda *args, **options: launch(kernel, grid, args, options),
    )


@contextlib.contextmanager
def compiled_for(capability):
    """Launches go through Triton's own specialization and compiler, and stop short of the GPU.

    Yields the distinct compiled kernels so far, by their hash.
    """
    kernels = {}

    def launch(kernel, grid, arguments, options):
        assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        if compiled := kernel.run(*arguments, grid=grid, warmup=True, **options):
            kernels[compiled.hash] = compiled

    driver = SimpleNamespace(
        # Triton caches by device, so each target gets one of its own.
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch.object(type(triton.runtime.driver), "active", driver), diverted(launch):
        yield kernels


@contextlib.contextmanager
def specializations():
    """Yields what Triton would have compiled so far, without the time that it takes."""
    asked = set()
    with (
        # No other test compiles for this target, so Triton has nothing cached for it.
        compiled_for(87),
        mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, *_: asked.add((kernel, key))),
    ):
        yield asked


class BreaksCapture(Exception):
    pass


class CaptureRules(TorchDispatchMode):
    """Refuses the operations that a CUDA graph cannot hold, or would hold with a stale value."""

    _HOST = frozenset({"lift_fresh", "lift_fresh_copy", "item", "_local_scalar_dense", "is_nonzero", "equal"})
    _DATA_SHAPED = frozenset({"nonzero", "masked_select", "_unique2", "bincount"})

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in self._HOST | self._DATA_SHAPED:
            raise BreaksCapture(name)
        if name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        ):
            raise BreaksCapture(f"{name} with a mask")
        self.check(name, (args, kwargs))
        result = operation(*args, **(kwargs or {}))
        self.check(name, result)
        self.passed(operation, args, kwargs or {}, result)
        return result

    def check(self, name, operands):
        if any(isinstance(x, torch.Tensor) and x.device.type != self._device for x in tree_leaves(operands)):
            raise BreaksCapture(f"{name} touches another device")

    def passed(self, operation, args, kwargs, result):
        """Called for each operation that a graph can hold."""
