"""Adds LoRA adapters' updates to a model's linear layers, whatever their format is."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hotseat_engine.models.formats.interface import Linear
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import AdapterBatch, AddLora, Site


class SlotViews:
    """A view of the arena's slots, and the adapters that the tokens of the present forward pass use.

    The layers add updates only inside `applied`. So a pass without adapters costs nothing, and a drafter that
    shares its target's embedding and head gets the plain ones.
    """

    def __init__(self, weights: Tensor, sites: Mapping[str, Site], rank: int) -> None:
        """`weights` has a row for each slot, and `sites` an entry for each linear layer, by its name."""
        self.weights, self.sites = weights, sites
        self._tables, self._rank = weights.view(torch.int64), rank
        self._entries = sum(len(site.widths) for site in sites.values())
        self._add: AddLora | None = None

    @contextmanager
    def applied(self, slots: Tensor, kernels: Kernels) -> Iterator[None]:
        """`slots` has each token's slot. They count from 1, and 0 stands for the base model."""
        self._add = kernels.lora(AdapterBatch(slots, self.weights, self._tables, self._entries, self._rank))
        try:
            yield
        finally:
            self._add = None

    def updated(self, out: Tensor, x: Tensor, site: Site) -> Tensor:
        """Adds to `out`, which the layer at `site` has computed from `x`, and returns it."""
        if self._add:
            self._add(out, x, site)
        return out


@dataclass(frozen=True, eq=False)
class AdaptedLinear:
    base: Linear
    slots: SlotViews
    site: Site

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self.slots.updated(self.base(x, kernels), x, self.site)

    def checks(self, trials: Trials) -> Iterable[Check]:
        yield from self.base.checks(trials)
        yield lora_check(trials, self.site, one_hot=False)


def lora_check(trials: Trials, site: Site, *, one_hot: bool) -> Check:
    return "lora", partial(trials.lora, site.inputs, site.outputs, site.widths, one_hot)
