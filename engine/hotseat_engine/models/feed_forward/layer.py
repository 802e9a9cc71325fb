"""A gated MLP and a mixture of experts. Each returns this rank's term of a sum over the ranks."""

from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor

from hotseat_engine.models.feed_forward.router import build_router
from hotseat_engine.models.feed_forward.spec import Experts, Mlp
from hotseat_engine.models.layers.builder import Builder
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface import Kernels


class MlpLayer:
    def __init__(self, spec: Mlp, builder: Builder) -> None:
        self._inner, self._activation = builder.model.shard.count(spec.inner), builder.model.activation
        self._gate_up, self._down = builder.linear("gate_up"), builder.linear("down")
        self._output_gate = builder.linear("output_gate") if spec.names.output_gate else None

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        out = self._down(kernels.gate(self._gate_up(x, kernels), self._activation), kernels)
        return out.mul_(self._output_gate(x, kernels).sigmoid_()) if self._output_gate else out

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield "gate", partial(trials.gate, self._inner, self._activation)


class ExpertsLayer:
    def __init__(self, spec: Experts, builder: Builder, scales: Tensor | None = None) -> None:
        """`scales` has a factor for each expert's routing weight."""
        shard = builder.model.shard
        self._router, self._scales = build_router(spec, builder), scales
        self._experts = builder.experts("experts.gate_up", "experts.down", spec.top_k)
        self._first_held = shard.span(spec.count).start if shard.experts else 0

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self.routed(x, x, kernels)

    def routed(self, x: Tensor, router_input: Tensor, kernels: Kernels) -> Tensor:
        """Sends each token of `x` to the experts that the router chooses for its row of `router_input`."""
        chosen, shares = self._router(router_input, kernels)
        if self._scales is not None:
            shares = shares * self._scales[chosen]
        return self._experts(x, chosen - self._first_held, shares.to(x.dtype), kernels)

    def checks(self, trials: Trials) -> Iterable[Check]:
        """The model's format launches all of the experts' kernels, and has its own checks for them."""
        return ()


class SharedExpertLayer:
    """Routed experts beside an MLP that every token passes. Their outputs are added."""

    def __init__(self, mlp: Mlp, experts: Experts, builder: Builder) -> None:
        self._mlp, self._experts = MlpLayer(mlp, builder), ExpertsLayer(experts, builder)

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self._mlp(x, kernels) + self._experts(x, kernels)

    def checks(self, trials: Trials) -> Iterator[Check]:
        return self._mlp.checks(trials)


def build_feed_forward(
    mlp: Mlp | None, experts: Experts | None, builder: Builder
) -> MlpLayer | ExpertsLayer | SharedExpertLayer:
    if experts:
        return SharedExpertLayer(mlp, experts, builder) if mlp else ExpertsLayer(experts, builder)
    assert mlp is not None
    return MlpLayer(mlp, builder)
