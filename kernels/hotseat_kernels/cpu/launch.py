"""A CPU kernel: compiled once for each set of types and constants, and called with tensors."""

from array import array
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotseat_kernels.cpu.compiler import Compiled
from hotseat_kernels.cpu.language import ADDRESS, Code, Pointer, Value
from hotseat_kernels.cpu.thread_pool import ThreadPool

_POOL = ThreadPool()
# A call with fewer numbers than this stays on its thread, since another would come too late to help.
_SHARED_FROM = 2**17


class Launches:
    """Kernel calls in order, with their arguments. Calling it makes them all, in one call of compiled code.

    It holds addresses, and not the tensors that lie there.
    """

    def __init__(self) -> None:
        self._calls, self._args, self._helpers = array("q"), list["array[int]"](), 0

    def add(self, function: Compiled, args: "array[int]", helpers: int) -> None:
        self._calls.extend((function.address, args.buffer_info()[0], helpers))
        self._args.append(args)
        self._helpers = max(self._helpers, helpers)

    def __call__(self) -> None:
        _POOL.run(self._calls, self._helpers)


# While `replay.py` records, it is told of each call through this.
on_launch: ContextVar[Callable[[Compiled, "array[int]", int], None] | None] = ContextVar(
    "on_launch", default=None
)


class Kernel:
    """Wraps a function that takes a `Code`, then arguments, and then constants by keyword.

    The function gets a `Pointer` for a tensor, which must be contiguous, a `Value` for an int, and None for
    None. The kernel owns the code compiled so far. A call's `work` is roughly how many numbers it handles.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._compiled: dict[Hashable, Compiled] = {}

    def __call__(self, work: int, *arguments: Tensor | int | None, **constants: Hashable) -> None:
        # The first entry counts the tasks that threads have taken, and the arguments follow.
        args, types = array("q", (0,)), list[Any]()
        for argument in arguments:
            if argument is None or type(argument) is int:
                args.append(argument or 0)
                types.append(type(argument))
            elif isinstance(argument, Tensor) and argument.is_contiguous():
                args.append(argument.data_ptr())
                types.append(argument.dtype)
            else:
                raise ValueError(f"{self._write.__name__} takes only integers and contiguous tensors")
        key = (*types, *constants.values())
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled.setdefault(key, Compiled(partial(self._entry, types, constants)))
        helpers = 0 if work < _SHARED_FROM else torch.get_num_threads() - 1
        if listener := on_launch.get():
            listener(compiled, args, helpers)
        if helpers:
            _POOL.run(array("q", (compiled.address, args.buffer_info()[0], helpers)), helpers)
        else:
            compiled.call(args.buffer_info()[0])

    def _entry(self, types: list[Any], constants: dict[str, Hashable], code: Code) -> None:
        arguments: list[Pointer | Value | None] = []
        for index, kind in enumerate(types, start=1):
            value = code.args[index]
            if isinstance(kind, torch.dtype):
                arguments.append(Pointer(code, code.builder.inttoptr(value.value, ADDRESS), kind))
            else:
                arguments.append(value if kind is int else None)
        self._write(code, *arguments, **constants)
