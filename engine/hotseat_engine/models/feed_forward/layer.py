"""What follows a layer's mixer: an MLP, experts, or both."""

import torch
from torch import Tensor

from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.layers.linear import Linear, Tensors
from hotseat_engine.models.spec import Experts, Layer, ModelSpec
from hotseat_kernels.interface import Kernels


class MlpLayer:
    def __init__(self, model: ModelSpec, tensors: Tensors) -> None:
        self._activation = model.activation
        self._gate_up, self.down = Linear(tensors, "gate_up"), Linear(tensors, "down")
        self._opening = tensors.get("opening")

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        out = self.down(kernels.gate(self._gate_up(x, kernels), self._activation), kernels)
        return out if self._opening is None else out.mul_(kernels.linear(x, self._opening).sigmoid_())


class ExpertsLayer:
    def __init__(self, model: ModelSpec, spec: Experts, tensors: Tensors) -> None:
        self.spec, self._activation = spec, model.activation
        self.router, self._scales = Linear(tensors, "router"), tensors.get("expert_scales")
        self.gate_up, self.down = tensors["experts.gate_up"], tensors["experts.down"]
        self._first = model.shard.span(spec.count).start if model.shard.experts else 0

    def __call__(self, x: Tensor, scores: Tensor, kernels: Kernels) -> Tensor:
        shares, chosen = scores.softmax(1, dtype=torch.float32).topk(self.spec.top_k, sorted=False)
        if self.spec.normalized:
            shares = shares / shares.sum(1, keepdim=True)
        if self._scales is not None:
            shares = shares * self._scales[chosen]
        local = chosen - self._first
        return kernels.experts(x, self.gate_up, self.down, local, shares.to(x.dtype), self._activation)


class Feed:
    def __init__(self, model: ModelSpec, spec: Layer, tensors: Tensors, collectives: Collectives) -> None:
        self.mlp = MlpLayer(model, tensors) if spec.mlp else None
        self.experts = ExpertsLayer(model, spec.experts, tensors) if spec.experts else None
        self._model, self._tensors, self._sum = model, tensors, collectives.all_reduce

    def __call__(self, x: Tensor, normed: Tensor, kernels: Kernels) -> Tensor:
        """The update of the stream `x`."""
        mlp, experts = self.mlp, self.experts
        if mlp and experts and self._model.sandwich_norms:
            return self._side_by_side(x, mlp(normed, kernels), experts, kernels)
        terms = [mlp(normed, kernels)] if mlp else []
        terms += [experts(normed, experts.router(normed, kernels), kernels)] if experts else []
        return self._sum(sum(terms[1:], terms[0]))

    def _side_by_side(self, x: Tensor, dense: Tensor, experts: ExpertsLayer, kernels: Kernels) -> Tensor:
        def norm(values: Tensor, name: str) -> Tensor:
            return kernels.norm(values, self._tensors[name], self._model.norm_eps)

        scores = experts.router(norm(x, "router_norm").mul_(x.shape[1] ** -0.5), kernels)
        sparse = experts(norm(x, "experts_norm"), scores, kernels)
        return norm(self._sum(dense), "after_mlp").add_(norm(self._sum(sparse), "after_experts"))
