"""Records a function's work on tensors, and does it again without its Python, as a CUDA graph does on a GPU.

A decode step makes hundreds of kernel calls, and the Python around them takes a third of its time. A replay
reads and writes the addresses that the recording did, so new inputs must be put where the old ones lay.
"""

import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hotseat_kernels.cpu.compiler import Compiled
from hotseat_kernels.cpu.launch import Launches, on_launch

# What a function may ask of torch, by name. Anything else may hand a tensor's numbers to Python, or give a
# result whose shape depends on them, and then the next run might have other work to do.
_FACTS = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_VIEWS = {"__getitem__", "contiguous", "flatten", "narrow", "select", "unsqueeze", "view"}
_ARITHMETIC = {"add", "clamp", "cos", "embedding", "gt", "mul", "remainder", "sigmoid", "sin", "sub", "where"}
_ARITHMETIC |= {f"{name}_" for name in _ARITHMETIC} | {"linear", "zeros_like"}


@dataclass(frozen=True)
class Replay:
    """Runs of kernel calls, and the few operations of torch between them."""

    actions: list[Callable[[], None]]
    # The tensors whose addresses the kernel calls hold.
    tensors: list[Tensor]
    result: Tensor

    def __call__(self) -> Tensor:
        """Returns the same tensor each time, with new numbers in it."""
        for action in self.actions:
            action()
        return self.result


def record(function: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
    """Runs `function`, and returns its result, and its replay unless it did what cannot be replayed."""
    recorder = _Recorder()
    token = on_launch.set(recorder.note_launch)
    try:
        with recorder:
            result = function()
    finally:
        on_launch.reset(token)
    return result, Replay(recorder.actions, recorder.tensors, result) if recorder.replayable else None


class _Recorder(TorchFunctionMode):
    """Sees every use of a tensor, and owns the buffers that it hands out in place of new tensors.

    It hands a buffer out again once its last tensor is gone. So all layers share a few, which stay in the
    CPU's cache, and a replay keeps no more memory than one layer needs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Callable[[], None]] = []
        self.tensors: list[Tensor] = []
        self.replayable = True
        # All buffers by their address, and the free ones by their size.
        self._buffers: dict[int, Tensor] = {}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def note_launch(self, function: Compiled, args: "array[int]", helpers: int) -> None:
        if not (self.actions and isinstance(launches := self.actions[-1], Launches)):
            self.actions.append(launches := Launches())
        launches.add(function, args, helpers)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        if name in _FACTS or not self.replayable:
            return result
        if name in _ALLOCATIONS:
            return self._buffer_like(result)
        if name == "data_ptr":
            if _storage(args[0]) not in self._buffers:
                self.tensors.append(args[0])
        elif name in _ARITHMETIC:
            if result is not args[0]:
                result = self._buffer_like(result).copy_(result)
            operation = partial(func, *map(self._without_lease, args), **kwargs or {})
            self.actions.append(partial(_repeat, operation, self._without_lease(result)))
        else:
            indexed = any(isinstance(argument, Tensor) for argument in args[1:])
            self.replayable = name in _VIEWS and not indexed and _storage(result) == _storage(args[0])
        return result

    def _buffer_like(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_contiguous() and tensor.numel()):
            return tensor
        if not (free := self._free[tensor.nbytes]):
            free.append(tensor.view(-1).view(torch.uint8))
            self.tensors.append(tensor)
            self._buffers[tensor.data_ptr()] = free[0]
        # This array lives exactly as long as the tensor that is made of it, or any view of that.
        lease = (buffer := free.pop()).numpy()
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease).view(tensor.dtype).view(tensor.shape)

    def _without_lease(self, value: Any) -> Any:
        """Returns the same numbers, in a form that an action may keep while their buffer serves others."""
        if not isinstance(value, Tensor) or (buffer := self._buffers.get(_storage(value))) is None:
            return value
        return buffer.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _repeat(operation: Callable[[], Tensor], result: Tensor) -> None:
    result.copy_(operation())
