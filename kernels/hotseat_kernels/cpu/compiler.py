"""Turns a function that writes code into one that this CPU can run."""

import ctypes
import hashlib
from collections.abc import Callable
from typing import Protocol

from llvmlite import binding, ir

from hotseat_kernels.cpu import host
from hotseat_kernels.cpu.language import ADDRESS, Code

binding.check_jit_execution()
binding.initialize_native_target()
binding.initialize_native_asmprinter()

# All that machine code depends on, besides its source.
TARGET = binding.llvm_version_info, host.TRIPLE, host.NAME, host.FEATURES.flatten()


class ObjectCache(Protocol):
    """Keeps machine code, and the choices of `choice.py`, by a digest of all that they depend on."""

    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, machine_code: bytes, /) -> None: ...

    def setdefault(self, key: str, content: bytes, /) -> bytes | None:
        """Returns the first content that any process gave for the key, or None if it cannot keep any."""


# A program that wants its kernels to outlive the process puts its own cache here.
cache: ObjectCache = {}


class Compiled:
    """Owns one function's machine code. `call` takes the address of `code.args`, and releases the GIL."""

    def __init__(self, write: Callable[[Code], None]) -> None:
        text, machine = source_of(write), target_machine()
        key = hashlib.sha256(repr((*TARGET, text)).encode())
        if (machine_code := cache.get(key.hexdigest())) is None:
            machine_code = cache[key.hexdigest()] = _compile(text, machine)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("entry")
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)


def source_of(write: Callable[[Code], None]) -> str:
    source = ir.Module()
    code = Code(ir.Function(source, ir.FunctionType(ir.VoidType(), [ADDRESS]), "entry"))
    write(code)
    code.builder.ret_void()
    return str(source)


def target_machine() -> binding.TargetMachine:
    target = binding.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(host.NAME, host.FEATURES.flatten(), jit=True)


def _compile(text: str, machine: binding.TargetMachine) -> bytes:
    return bytes(machine.emit_object(optimized(text, machine)))


def optimized(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(text)
    module.verify()
    # The loops are written as they should run, so this only moves variables to registers and tidies up.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module
