"""Runs a model's layers in order, from the embeddings to the final hidden states."""

import pkgutil
from collections.abc import Iterator, Sequence

from torch import Tensor

from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.stack.pre_norm import PreNormLayer, ResidualStream
from hotseat_engine.models.stack.spec import Layer
from hotseat_kernels.checks.trials import Check, Trials


class Stack:
    """A model's layers, from embeddings to final hidden states. Read `pre_norm.py` next."""

    def __init__(self, layers: Sequence[Layer], builder: Builder, caches: Sequence[LayerCache]) -> None:
        self._layers: list[PreNormLayer] = [
            pkgutil.resolve_name(layer.implementation)(layer, builder.for_layer(index), caches[index])
            for index, layer in enumerate(layers)
        ]
        self._norm, self._residual_scale = builder.norm("norm"), builder.model.residual_scale

    def __call__(self, embedded: Tensor, step: Step, deepstack: Sequence[Tensor] = ()) -> Tensor:
        """Writes the step's KV and states, and returns each token's final hidden state.

        `deepstack` has what each of the first layers adds to the tokens of images.
        """
        x = ResidualStream(embedded, self._residual_scale, step.kernels)
        for index, layer in enumerate(self._layers):
            layer(x, step)
            if index < len(deepstack):
                assert step.inputs.image_rows is not None
                x.add_to_rows(step.inputs.image_rows, deepstack[index])
        return x.normed(self._norm)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield self._norm.check_of_sum(trials)
        for layer in self._layers:
            yield from layer.checks(trials, max_model_len)
