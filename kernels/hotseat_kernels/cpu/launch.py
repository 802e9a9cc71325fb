"""Compiles a CPU kernel once for each set of types and constants, and runs it on torch's threads."""

import ctypes
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

from hotseat_kernels.cpu.language import ADDRESS, Code, Number, Pointer

binding.check_jit_execution()
binding.initialize_native_target()
binding.initialize_native_asmprinter()

# Runs a function on each of a team of OpenMP's threads. These are torch's own, so no two pools compete.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes, _parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
# Numbers to work on, below which a second thread would come too late to help.
_SHARED_FROM = 2**15

Argument = Tensor | int | None


@dataclass(frozen=True)
class _Compiled:
    # It owns the code.
    engine: Any
    address: int
    call: Callable[[int], None]


class Kernel:
    """Wraps a function of a `Code`, of arguments, and by keyword of constants.

    It is given a `Pointer` for a tensor, which must be contiguous, a `Number` for an int, and None as it is.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._compiled: dict[Hashable, _Compiled] = {}

    def __call__(self, work: int, *arguments: Argument, **constants: Hashable) -> None:
        # The arguments, and last the count of tasks that have been taken.
        words, types = array("q"), list[Any]()
        for each in arguments:
            if each is None or type(each) is int:
                words.append(each or 0)
                types.append(type(each))
            elif isinstance(each, Tensor) and each.is_contiguous():
                words.append(each.data_ptr())
                types.append(each.dtype)
            else:
                raise ValueError(f"{self._write.__name__} takes only integers and contiguous tensors")
        words.append(0)
        key = (*types, *constants.values())
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled.setdefault(key, _compile(self._module(types, constants)))
        if work < _SHARED_FROM:
            compiled.call(words.buffer_info()[0])
        else:
            _parallel(compiled.address, words.buffer_info()[0], torch.get_num_threads(), 0)

    def _module(self, types: list[Any], constants: dict[str, Hashable]) -> Any:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ADDRESS]), "kernel")
        code = Code(function, len(types))
        arguments: list[Pointer | Number | None] = []
        for index, kind in enumerate(types):
            word = code.words[index]
            if isinstance(kind, torch.dtype):
                arguments.append(Pointer(code, code.builder.inttoptr(word.value, ADDRESS), kind))
            else:
                arguments.append(word if kind is int else None)
        self._write(code, *arguments, **constants)
        code.builder.ret_void()
        return module


def _compile(source: Any) -> _Compiled:
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
    )
    module = binding.parse_assembly(str(source))
    module.verify()
    # The loops are written as they should run, so this only moves variables to registers and tidies up.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    return _Compiled(engine, address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address))
