"""The kernels that a CPU serves bfloat16 with. They take contiguous tensors.

An operation that is not named here runs as its reference.
"""

from dataclasses import replace
from functools import partial

from hotseat_kernels.cpu.add_norm import add_norm, norm
from hotseat_kernels.cpu.attention import attention
from hotseat_kernels.cpu.gate import gate
from hotseat_kernels.cpu.linear import linear
from hotseat_kernels.cpu.lora import lora
from hotseat_kernels.cpu.quantized import quantized_linear
from hotseat_kernels.cpu.rope_write import rope_write
from hotseat_kernels.reference.experts import experts
from hotseat_kernels.reference.kernels import REFERENCE

COMPILED = replace(
    REFERENCE,
    linear=linear,
    quantized_linear=quantized_linear,
    add_norm=add_norm,
    norm=norm,
    gate=gate,
    rope_write=rope_write,
    # The reference's loop over experts, with the compiled kernels inside it.
    experts=partial(experts, linear=linear, quantized_linear=quantized_linear, gate=gate),
    attention=attention,
    lora=lora,
)
# For float32 and float16, torch is fast enough at everything but unpacking.
UNPACKING = replace(
    REFERENCE, quantized_linear=quantized_linear, experts=partial(experts, quantized_linear=quantized_linear)
)
