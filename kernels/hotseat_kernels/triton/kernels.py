"""The Triton kernels, which a GPU serves with. They take contiguous tensors."""

from hotseat_kernels.interface import Kernels
from hotseat_kernels.reference.linear import linear
from hotseat_kernels.triton.add_norm import add_norm, norm
from hotseat_kernels.triton.attention import Attention
from hotseat_kernels.triton.delta_rule import DeltaRule
from hotseat_kernels.triton.experts import experts
from hotseat_kernels.triton.gate import gate
from hotseat_kernels.triton.rope_write import rope_write

TRITON = Kernels(
    linear=linear,
    add_norm=add_norm,
    norm=norm,
    gate=gate,
    rope_write=rope_write,
    experts=experts,
    attention=Attention,
    delta_rule=DeltaRule,
)
