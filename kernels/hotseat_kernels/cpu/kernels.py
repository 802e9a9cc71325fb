"""The kernels that a CPU serves with. They take contiguous tensors.

An operation that is not named here runs as its reference.
"""

from dataclasses import replace
from functools import partial

from hotseat_kernels.cpu.add_norm import add_layer_norm, add_norm, layer_norm, norm
from hotseat_kernels.cpu.attention.packed import PackedAttention
from hotseat_kernels.cpu.attention.paged import PagedAttention
from hotseat_kernels.cpu.gate import activate, gate
from hotseat_kernels.cpu.host import HAS_FLOAT16
from hotseat_kernels.cpu.lora import lora
from hotseat_kernels.cpu.products.linear import linear, quantized_linear
from hotseat_kernels.cpu.rope_write import rope_write
from hotseat_kernels.reference.experts import experts
from hotseat_kernels.reference.kernels import REFERENCE

COMPILED = replace(
    REFERENCE,
    linear=linear,
    quantized_linear=quantized_linear,
    add_norm=add_norm,
    norm=norm,
    add_layer_norm=add_layer_norm,
    layer_norm=layer_norm,
    activate=activate,
    gate=gate,
    rope_write=rope_write,
    # The reference's loop over experts, with the compiled kernels inside it.
    experts=partial(experts, linear=linear, quantized_linear=quantized_linear, gate=gate),
    attention=PagedAttention,
    packed_attention=PackedAttention,
    lora=lora,
)
# torch does everything but the unpacking.
UNPACKING = replace(
    REFERENCE, quantized_linear=quantized_linear, experts=partial(experts, quantized_linear=quantized_linear)
)
# In float32 and float16, torch's small operations are fast enough for a decode, but not for an encoder.
FLOATS = replace(
    UNPACKING,
    linear=linear,
    add_layer_norm=add_layer_norm,
    layer_norm=layer_norm,
    activate=activate,
    packed_attention=PackedAttention,
)
# An older x86 has no instruction that widens float16.
BY_DTYPE = {
    "bfloat16": COMPILED,
    "float16": FLOATS if HAS_FLOAT16 else UNPACKING,
    "float32": FLOATS,
}
