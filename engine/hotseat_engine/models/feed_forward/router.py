"""The routers, which choose each token's experts and say how much each counts."""

import torch
from torch import Tensor

from hotseat_engine.models.feed_forward.spec import Experts, SigmoidRouting
from hotseat_engine.models.layers.builder import Builder
from hotseat_kernels.interface import Kernels


class SoftmaxRouter:
    def __init__(self, spec: Experts, builder: Builder) -> None:
        self._spec, self._linear = spec, builder.linear("router")

    def __call__(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts, and their shares in float32. Both are [tokens, top_k]."""
        scores = self._linear(x, kernels).softmax(1, dtype=torch.float32)
        shares, chosen = scores.topk(self._spec.top_k, sorted=False)
        return chosen, shares / shares.sum(1, keepdim=True) if self._spec.normalized else shares


class SigmoidRouter:
    """It works in float32, since in 16 bits many experts' scores would be equal."""

    def __init__(self, spec: Experts, routing: SigmoidRouting, builder: Builder) -> None:
        self._spec, self._routing = spec, routing
        self._weight, self._correction = builder.tensor("float_router"), builder.tensor("router_correction")

    def __call__(self, x: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts, and their shares in float32. Both are [tokens, top_k]."""
        scores = kernels.linear(x.float(), self._weight, None).sigmoid_()
        chosen = self._in_best_groups(scores + self._correction).topk(self._spec.top_k, sorted=False).indices
        shares = scores.gather(1, chosen)
        if self._spec.normalized:
            # Every sigmoid may have underflowed.
            shares = shares / shares.sum(1, keepdim=True).add_(1e-20)
        return chosen, shares.mul_(self._routing.scale)

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """Rules out the experts of the other groups. A group's score is the sum of its two highest."""
        routing = self._routing
        if routing.top_groups == routing.groups:
            return scores
        grouped = scores.view(-1, routing.groups, self._spec.count // routing.groups)
        totals = grouped.topk(2, sorted=False).values.sum(2)
        best = totals.topk(routing.top_groups, sorted=False).indices
        ruled_out = torch.ones_like(totals, dtype=torch.bool).scatter_(1, best, False)
        return grouped.masked_fill_(ruled_out.unsqueeze(2), -torch.inf).flatten(1)


def build_router(spec: Experts, builder: Builder) -> SoftmaxRouter | SigmoidRouter:
    return SigmoidRouter(spec, spec.sigmoid, builder) if spec.sigmoid else SoftmaxRouter(spec, builder)
