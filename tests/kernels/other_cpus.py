"""Shows the kernels another CPU, in a process of its own, since they look at the host when they are imported.

`python -m tests.kernels.other_cpus CPU` prints the assembly of the main kernels, as JSON. With arguments for
pytest after that, it runs those tests on that CPU's tiles, which LLVM lowers to this machine's instructions.
"""

import json
import sys
from unittest import mock

import pytest
import torch
from llvmlite import binding

_AVX512 = dict.fromkeys(("avx2", "avx512bw", "f16c"), True)
CPUS = {
    "skylake-avx512": ("x86_64", _AVX512),
    "sapphirerapids": ("x86_64", _AVX512),
    "znver4": ("x86_64", _AVX512 | {"avx512bf16": True}),
    "neoverse-n1": ("aarch64", {"neon": True}),
}


def look_like(cpu):
    """Imports the module `host`, and returns it."""
    architecture, features = CPUS[cpu]
    with mock.patch.multiple(
        binding,
        get_process_triple=lambda: f"{architecture}-unknown-linux-gnu",
        get_host_cpu_name=lambda: cpu,
        get_host_cpu_features=lambda: binding.FeatureMap(features),
    ):
        from hotseat_kernels.cpu import host
    return host


def assembly():
    from hotseat_kernels.checks.matrices import SCHEMES
    from hotseat_kernels.checks.trials import HeadShapes, Trials
    from hotseat_kernels.cpu import compiler

    texts, cpu = [], torch.device("cpu")

    def compile_only(self, write):
        texts.append(compiler.source_of(write))
        self.call, self.address = lambda _: None, 0

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with mock.patch.object(compiler.Compiled, "__init__", compile_only):
        from hotseat_kernels.cpu.attention import paged
        from hotseat_kernels.cpu.products import dots, outer, pairs, quantized

        x, weight = torch.ones(1, 128).bfloat16(), torch.ones(64, 128).bfloat16()
        codes = SCHEMES["int4"].random((64, 128), cpu)
        attend = Trials(torch.bfloat16, cpu).attention(HeadShapes(3, 1, 64, 16, 32), [(2, 2)])
        launches = {
            "dots": lambda: dots.linear(x, weight),
            "outer": lambda: outer.linear(x, weight),
            "int4 dots": lambda: quantized.dots_linear(x, codes),
            "int4 outer": lambda: quantized.outer_linear(x, codes),
            "fp8 outer": lambda: quantized.outer_linear(x, SCHEMES["fp8"].random((64, 128), cpu)),
            "runs": lambda: attend(mock.Mock(attention=paged.by_runs)),
        }
        if pairs.can_read(weight):
            launches["pairs"] = lambda: pairs.linear(x, weight)
        machine = compiler.target_machine()
        machine.set_asm_verbosity(True)
        for name, launch in launches.items():
            launch()
            yield name, machine.emit_assembly(compiler.optimized(texts[-1], machine))


if __name__ == "__main__":
    host = look_like(sys.argv[1])
    if sys.argv[2:]:
        host.TRIPLE, host.NAME = binding.get_process_triple(), binding.get_host_cpu_name()
        host.FEATURES = binding.get_host_cpu_features()
        sys.exit(pytest.main(sys.argv[2:]))
    print(json.dumps(dict(assembly())))
