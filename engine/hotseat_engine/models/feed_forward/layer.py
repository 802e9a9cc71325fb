"""A gated MLP and a mixture of experts. Each returns this rank's term of a sum over the ranks."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from hotseat_engine.models.feed_forward.router import Router
from hotseat_engine.models.feed_forward.spec import Experts, Mlp
from hotseat_engine.models.layers.builder import Builder
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.feed_forward import SharedExpert
from hotseat_kernels.interface.kernels import Kernels


class MlpLayer:
    def __init__(self, spec: Mlp, builder: Builder) -> None:
        self._inner, self._activation = builder.model.shard.count(spec.inner), builder.model.activation
        self._gate_up, self._down = builder.linear("gate_up"), builder.linear("down")

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self._down(kernels.gate(self._gate_up(x, kernels), self._activation), kernels)

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield "gate", partial(trials.gate, self._inner, self._activation)


class ExpertsLayer:
    def __init__(self, spec: Experts, builder: Builder, scales: Tensor | None = None) -> None:
        """`scales` has a factor for each expert's routing weight."""
        self._router = Router(spec, builder, scales)
        self._experts = builder.experts("experts.gate_up", "experts.down", spec.top_k)

    def __call__(self, x: Tensor, kernels: Kernels, shared: SharedExpert | None = None) -> Tensor:
        return self._experts(x, self._router(x, kernels), shared, kernels)

    def routed(self, x: Tensor, router_input: Tensor, kernels: Kernels) -> Tensor:
        """Sends each token of `x` to the experts that the router chooses for its row of `router_input`."""
        return self._experts(x, self._router(router_input, kernels), None, kernels)

    def checks(self, trials: Trials) -> Iterator[Check]:
        """The model's format has its own checks for the experts' products."""
        yield self._router.check(trials)


class SharedExpertLayer:
    """Routed experts beside an MLP that every token passes. Their outputs are added."""

    def __init__(self, mlp: Mlp, experts: Experts, builder: Builder) -> None:
        self._mlp, self._experts = MlpLayer(mlp, builder), ExpertsLayer(experts, builder)
        self._gate = builder.linear("output_gate") if mlp.names.output_gate else None

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        gate = self._gate(x, kernels) if self._gate else None
        return self._experts(x, kernels, SharedExpert(self._mlp(x, kernels), gate))

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield from self._mlp.checks(trials)
        yield from self._experts.checks(trials)


def build_feed_forward(
    mlp: Mlp | None, experts: Experts | None, builder: Builder
) -> MlpLayer | ExpertsLayer | SharedExpertLayer:
    if experts:
        return SharedExpertLayer(mlp, experts, builder) if mlp else ExpertsLayer(experts, builder)
    assert mlp is not None
    return MlpLayer(mlp, builder)
