"""The plain path: what a CPU serves with, and what every Triton kernel is checked against."""

from hotseat_kernels.add_norm_twin import add_norm, norm
from hotseat_kernels.attention_twin import Attention
from hotseat_kernels.delta_rule_twin import DeltaRule
from hotseat_kernels.experts_twin import experts
from hotseat_kernels.gate_twin import gate
from hotseat_kernels.interface import Kernels
from hotseat_kernels.linear_twin import linear
from hotseat_kernels.rope_write_twin import rope_write

TWINS = Kernels(
    linear=linear,
    add_norm=add_norm,
    norm=norm,
    gate=gate,
    rope_write=rope_write,
    experts=experts,
    attention=Attention,
    delta_rule=DeltaRule,
)
