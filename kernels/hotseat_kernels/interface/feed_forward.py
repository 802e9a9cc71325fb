"""The activations of an MLP, and how tokens choose their experts and pass through them."""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from hotseat_kernels.interface.linear import Matrix

# "gelu" is the approximation by tanh, and "exact_gelu" is the one by erf, which transformers calls "gelu".
Nonlinearity = Literal["silu", "gelu", "exact_gelu", "relu"]
# A pair is the alpha and the limit of gpt-oss's clamped SwiGLU: with both halves at most the limit, and `up`
# at least its negative, that is `gate * sigmoid(alpha * gate) * (up + 1)`.
Activation = Nonlinearity | tuple[float, float]
# The biases of the experts' two products: [experts, 2 * inner] and [experts, hidden].
ExpertBiases = tuple[Tensor, Tensor]


class Routing(NamedTuple):
    """How a router's logits become each token's choice of experts. By default the scores are a softmax."""

    top_k: int
    # True if the shares of the chosen experts are scaled to sum to 1.
    normalized: bool
    # The first expert that this rank holds. Choices are counted from it.
    first: int = 0
    # The shares are then multiplied by their experts' entries in `scales`, and by `scale`.
    scales: Tensor | None = None
    scale: float = 1.0
    # float32 [experts]. With it the scores are sigmoids, and it is added to them for the choice alone.
    correction: Tensor | None = None
    # With a correction, the experts may form equal groups, and a token chooses within its `top_groups` best.
    # A group's score is the sum of its two highest.
    groups: int = 1
    top_groups: int = 1


class Choices(NamedTuple):
    """Each token's experts, which all differ, in any order. One that this rank lacks adds nothing."""

    # int32 and float32 [tokens, top_k]
    experts: Tensor
    shares: Tensor
    # How many tokens an expert gets on average. It changes no result, and only sizes a kernel's tiles.
    per_expert: float


class SharedExpert(NamedTuple):
    """The `result` of an MLP that every token passes. It counts by the sigmoid of `gate`, if there is one."""

    # [tokens, hidden] and [tokens, 1]
    result: Tensor
    gate: Tensor | None = None


class Experts(Protocol):
    def __call__(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        choices: Choices,
        activation: Activation,
        biases: ExpertBiases | None = None,
        shared: SharedExpert | None = None,
    ) -> Tensor:
        """The sum of each token's chosen gated MLPs, weighted by their shares, and of the `shared` one.

        The weights are [experts, 2 * inner, hidden] and [experts, hidden, inner].
        """
