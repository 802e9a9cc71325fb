"""The router, which chooses each token's experts and says how much each counts."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from hotseat_engine.models.feed_forward.spec import Experts
from hotseat_engine.models.layers.builder import Builder
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.feed_forward import Choices, Routing
from hotseat_kernels.interface.kernels import Kernels


class Router:
    """Makes the logits, and has the kernels choose by them.

    Sigmoid routing makes them in float32, since in 16 bits many experts' scores would be equal.
    """

    def __init__(self, spec: Experts, builder: Builder, scales: Tensor | None = None) -> None:
        shard = builder.model.shard
        first = shard.span(spec.count).start if shard.experts else 0
        self._count, self._routing = spec.count, Routing(spec.top_k, spec.normalized, first, scales)
        self._logits: Callable[[Tensor, Kernels], Tensor]
        if not (sigmoid := spec.sigmoid):
            self._logits = builder.linear("router")
            return
        weight = builder.tensor("float_router")
        self._logits = lambda x, kernels: kernels.linear(x.float(), weight, None)
        self._routing = self._routing._replace(
            scale=sigmoid.scale,
            correction=builder.tensor("router_correction"),
            groups=sigmoid.groups,
            top_groups=sigmoid.top_groups,
        )

    def __call__(self, x: Tensor, kernels: Kernels) -> Choices:
        return kernels.route(self._logits(x, kernels), self._routing)

    def check(self, trials: Trials) -> Check:
        return "route", partial(trials.route, self._count, self._routing)
