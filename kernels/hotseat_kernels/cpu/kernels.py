"""The kernels that a CPU serves bfloat16 with. They take contiguous tensors."""

from functools import partial

from hotseat_kernels.cpu.add_norm import add_norm, norm
from hotseat_kernels.cpu.attention import attention
from hotseat_kernels.cpu.gate import gate
from hotseat_kernels.cpu.linear import linear
from hotseat_kernels.cpu.rope_write import rope_write
from hotseat_kernels.interface import Kernels
from hotseat_kernels.reference.delta_rule import DeltaRule
from hotseat_kernels.reference.experts import experts

COMPILED = Kernels(
    linear=linear,
    add_norm=add_norm,
    norm=norm,
    gate=gate,
    rope_write=rope_write,
    experts=partial(experts, linear=linear, gate=gate),
    attention=attention,
    delta_rule=DeltaRule,
)
