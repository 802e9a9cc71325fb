"""The list of all operations, which each back end fills in. The norms' signatures are here too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from hotseat_kernels.interface.attention import Attend, AttendPacked, Packing, Paging, RopeWrite
from hotseat_kernels.interface.feed_forward import Activation, Choices, Experts, Nonlinearity, Routing
from hotseat_kernels.interface.linear import AdapterBatch, AddLora, Product, Quantized
from hotseat_kernels.interface.recurrence import Convolve, DeltaRule, GatedNorm, Recurrence
from hotseat_kernels.interface.sampling import Sample


class AddNorm(Protocol):
    def __call__(
        self, residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns `residual + scale * update` and its RMS norm, each [tokens, hidden]."""


class AddLayerNorm(Protocol):
    def __call__(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns `residual + update` and its LayerNorm, each [tokens, hidden]."""


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation.

    Only `REFERENCE` names them all. A back end is `replace(REFERENCE, ...)` with the operations that it has,
    so a new operation needs only a field here and its reference, and then runs everywhere.
    """

    linear: Product[Tensor]
    quantized_linear: Product[Quantized]
    add_norm: AddNorm
    # The RMS norm along the last axis, given its weight and epsilon. Any norm's weight may be float32.
    norm: Callable[[Tensor, Tensor, float], Tensor]
    add_layer_norm: AddLayerNorm
    # LayerNorm along the last axis, given its weight, its bias in the same type, and epsilon.
    layer_norm: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    # Applies the function to each number of [tokens, inner]. It may overwrite its input, and return that.
    activate: Callable[[Tensor, Nonlinearity], Tensor]
    # Maps [tokens, 2 * inner] to [tokens, inner]: the activation of the first half, times the second.
    gate: Callable[[Tensor, Activation], Tensor]
    rope_write: RopeWrite
    # Chooses each token's experts by its row of [tokens, experts] logits.
    route: Callable[[Tensor, Routing], Choices]
    experts: Experts
    # Takes what a scan has read, [tokens, inner], and a tensor whose last `inner` columns are z.
    gated_norm: Callable[[Tensor, Tensor, GatedNorm], Tensor]
    # These are called once in a step, and the layers share the function that they return.
    attention: Callable[[Paging], Attend]
    packed_attention: Callable[[Packing], AttendPacked]
    convolution: Callable[[Recurrence], Convolve]
    delta_rule: Callable[[Recurrence], DeltaRule]
    # Mamba-2's recurrence, over the delta rule's operands: C and B are the queries and keys, and the time
    # step is the learning rate. It adds whole values, takes keys of any length, and scales no query.
    selective_scan: Callable[[Recurrence], DeltaRule]
    lora: Callable[[AdapterBatch], AddLora]
    sample: Sample
