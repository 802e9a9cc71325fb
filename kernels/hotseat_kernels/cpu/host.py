"""The CPU that kernels are compiled for. Every tile follows from its vectors and registers."""

from llvmlite import binding

TRIPLE: str = binding.get_process_triple()
NAME: str = binding.get_host_cpu_name()
FEATURES = binding.get_host_cpu_features()

# The float32 numbers in a vector register: with AVX-512, with AVX2, and with NEON or SSE.
LANES = 16 if FEATURES.get("avx512bw") else 8 if FEATURES.get("avx2") else 4
REGISTERS = 32 if LANES == 16 or TRIPLE.startswith(("aarch64", "arm64")) else 16
# An x86 from before 2012 would call a library for each float16.
HAS_FLOAT16: bool = FEATURES.get("f16c", True)
HAS_BFLOAT16: bool = FEATURES.get("avx512bf16", False)
# AMD's cores multiply subnormals at full speed, and Intel's take a hundred times as long.
FAST_SUBNORMALS = NAME.startswith("znver")
