"""The kernels that a GPU serves with. They take contiguous tensors.

An operation that is not named here runs as its reference.
"""

from dataclasses import replace

from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.triton.add_norm import add_layer_norm, add_norm, layer_norm, norm
from hotseat_kernels.triton.attention import Attention
from hotseat_kernels.triton.experts import experts
from hotseat_kernels.triton.gate import activate, gate
from hotseat_kernels.triton.lora import Lora
from hotseat_kernels.triton.packed_attention import PackedAttention
from hotseat_kernels.triton.quantized import quantized_linear
from hotseat_kernels.triton.recurrent.convolution import Convolve
from hotseat_kernels.triton.recurrent.gated_norm import gated_norm
from hotseat_kernels.triton.recurrent.scan import DeltaRule, SelectiveScan
from hotseat_kernels.triton.rope_write import rope_write
from hotseat_kernels.triton.routing import route
from hotseat_kernels.triton.sampling import sample

TRITON = replace(
    REFERENCE,
    quantized_linear=quantized_linear,
    add_norm=add_norm,
    norm=norm,
    add_layer_norm=add_layer_norm,
    layer_norm=layer_norm,
    activate=activate,
    gate=gate,
    rope_write=rope_write,
    route=route,
    experts=experts,
    gated_norm=gated_norm,
    attention=Attention,
    packed_attention=PackedAttention,
    convolution=Convolve,
    delta_rule=DeltaRule,
    selective_scan=SelectiveScan,
    lora=Lora,
    sample=sample,
)
