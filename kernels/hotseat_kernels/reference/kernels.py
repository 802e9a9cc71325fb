"""The reference kernels. They run on any device, and every other kernel is checked against them."""

from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.reference.add_norm import add_layer_norm, add_norm, layer_norm, norm
from hotseat_kernels.reference.attention import Attention
from hotseat_kernels.reference.convolution import Convolve
from hotseat_kernels.reference.delta_rule import DeltaRule
from hotseat_kernels.reference.experts import experts
from hotseat_kernels.reference.gate import activate, gate
from hotseat_kernels.reference.gated_norm import gated_norm
from hotseat_kernels.reference.linear import linear
from hotseat_kernels.reference.lora import Lora
from hotseat_kernels.reference.packed_attention import PackedAttention
from hotseat_kernels.reference.quantized import quantized_linear
from hotseat_kernels.reference.rope_write import rope_write
from hotseat_kernels.reference.routing import route
from hotseat_kernels.reference.sampling import sample
from hotseat_kernels.reference.selective_scan import SelectiveScan

REFERENCE = Kernels(
    linear=linear,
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
