"""A CPU kernel: compiled once for each set of types and constants, and called with tensors."""

from array import array
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotseat_kernels.cpu.compiler import Compiled
from hotseat_kernels.cpu.language import ADDRESS, Code, Pointer, Value
from hotseat_kernels.cpu.thread_pool import ThreadPool

_POOL = ThreadPool()
# Numbers to work on, below which another thread would come too late to help.
_SHARED_FROM = 2**17


class Kernel:
    """Wraps a function of a `Code`, of arguments, and by keyword of constants.

    It is given a `Pointer` for a tensor, which must be contiguous, a `Value` for an int, and None as it is.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._compiled: dict[Hashable, Compiled] = {}

    def __call__(self, work: int, *arguments: Tensor | int | None, **constants: Hashable) -> None:
        # The count of tasks that have been taken, and then the arguments.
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
        if work < _SHARED_FROM:
            compiled.call(args.buffer_info()[0])
        else:
            _POOL.run(compiled, args.buffer_info()[0], torch.get_num_threads())

    def _entry(self, types: list[Any], constants: dict[str, Hashable], code: Code) -> None:
        arguments: list[Pointer | Value | None] = []
        for index, kind in enumerate(types, start=1):
            value = code.args[index]
            if isinstance(kind, torch.dtype):
                arguments.append(Pointer(code, code.builder.inttoptr(value.value, ADDRESS), kind))
            else:
                arguments.append(value if kind is int else None)
        self._write(code, *arguments, **constants)
