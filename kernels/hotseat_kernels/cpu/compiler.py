"""Turns a function that writes code into one that this CPU can run."""

import ctypes
from collections.abc import Callable

from llvmlite import binding, ir

from hotseat_kernels.cpu.language import ADDRESS, Code

binding.check_jit_execution()
binding.initialize_native_target()
binding.initialize_native_asmprinter()


class Compiled:
    """Owns one function's machine code. `call` takes the address of `code.args`, and releases the GIL."""

    def __init__(self, write: Callable[[Code], None]) -> None:
        source = ir.Module()
        code = Code(ir.Function(source, ir.FunctionType(ir.VoidType(), [ADDRESS]), "entry"))
        write(code)
        code.builder.ret_void()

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
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("entry")
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
