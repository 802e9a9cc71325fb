"""The trials of routing and of the experts' products. `normal` makes a random tensor of a given shape."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Activation, Choices, ExpertBiases, Routing, SharedExpert
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import Matrix

# A step's tokens, and how many of them an expert is said to get on average, which decides the size of tile.
# The first step fits in one tile and is not ordered. The others fill more than one tile of each size.
EXPERT_STEPS = ((5, 1), (20, 1), (70, 40), (140, 140))
_ROUTED_TOKENS = 5


def route_trial(
    normal: Callable[..., Tensor], count: int, routing: Routing
) -> Callable[[Kernels], Sequence[Tensor]]:
    noise = normal(_ROUTED_TOKENS, count)
    if routing.correction is None:
        # The logits differ even in bfloat16, since a tie may go either way.
        logits = (4 * 2 ** (noise.argsort() / -64)).to(noise.dtype)
    else:
        logits = noise.float() + normal(_ROUTED_TOKENS, count).float() / 100
        routing = routing._replace(correction=normal(count).float() / 4)
    if routing.scales is not None:
        routing = routing._replace(scales=normal(count).sigmoid().to(routing.scales.dtype))
    ids = torch.arange(count, device=noise.device) - routing.first

    def trial(kernels: Kernels) -> list[Tensor]:
        # The choices may come in any order, so each expert's share is compared.
        choices = kernels.route(logits, routing)
        return [((choices.experts[:, :, None] == ids) * choices.shares[:, :, None]).sum(1)]

    return trial


def experts_trial(
    normal: Callable[..., Tensor],
    gate_up: Matrix,
    down: Matrix,
    top_k: int,
    activation: Activation,
    biases: ExpertBiases | None,
    steps: Sequence[tuple[int, int]],
) -> Callable[[Kernels], Sequence[Tensor]]:
    """One expert gets every token. The steps take turns at having no shared expert, one, and a gated one."""
    held, hidden, _ = down.shape
    inputs = []
    for index, (tokens, per_expert) in enumerate(steps):
        chosen = 1 + normal(tokens, held + top_k).argsort()[:, :top_k]
        chosen[:, 0] = 0
        # The choice -1, and those from `held` on, stand for another rank's experts.
        chosen = chosen.where(chosen != held, -1).int().contiguous()
        choices = Choices(chosen, normal(tokens, top_k).float().sigmoid(), per_expert)
        # The shared expert's result is too small to hide a wrong one of the others.
        result, opening = normal(tokens, hidden) / 100, normal(tokens, 1)
        shared = (None, SharedExpert(result), SharedExpert(result, opening))[index % 3]
        inputs.append((normal(tokens, hidden), choices, shared))
    return lambda kernels: [
        kernels.experts(x, gate_up, down, choices, activation, biases, shared)
        for x, choices, shared in inputs
    ]
