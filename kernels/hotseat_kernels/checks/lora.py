"""Random adapters in slots, for the trials of the LoRA kernels and of the graphs that launch them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import LORA_FIELDS, AdapterBatch, Site

# Slot 2 is never filled. Slot 3 has more tokens than a tile, and slot 1's ranks fill no whole step of a loop.
_SLOTS = [3, 0, 1, 3, 1, 0, 1, 4, 5, 5, *[3] * 17]
_RANKS = {1: 19, 3: 4, 4: 1, 5: 16}
_SPREAD, _LEAST_VECTOR = 0.02, 8


def fill_slot(slot: Tensor, sites: Iterable[Site], rank: int) -> None:
    """Writes an adapter whose matrices all share the same random numbers, as far as they fit in the slot."""
    sites = list(sites)
    table = torch.zeros(max(site.entry + len(site.widths) for site in sites), LORA_FIELDS, dtype=torch.int64)
    start = math.ceil(table.nbytes / 256) * 256 // slot.itemsize
    for site in sites:
        firsts = accumulate(site.widths, initial=0)
        for entry, (first, width) in enumerate(zip(firsts, site.widths, strict=False), site.entry):
            # Neighbouring segments begin at different places, so that a mix-up shows.
            a, b = start + entry % 4 * 16, start + 64 + entry % 3 * 16
            if b + rank * max(site.inputs, width) <= len(slot):
                table[entry] = torch.tensor([first, width, rank, a, b])
    slot[start:].normal_(std=_SPREAD)
    slot.view(torch.int64)[: table.numel()].copy_(table.flatten())


def random_batch(site: Site, slots: Sequence[int], ranks: dict[int, int], like: Tensor) -> AdapterBatch:
    """A step whose tokens use these slots. A slot that has no rank in `ranks` holds NaN."""
    entries, rank = site.entry + len(site.widths), max(ranks.values())
    size = (rank * max(site.inputs, *site.widths) + entries * LORA_FIELDS * 4) // 256 * 256 + 1024
    weights = like.new_full((max(ranks), size), math.nan)
    for slot, own_rank in ranks.items():
        fill_slot(weights[slot - 1], [site], own_rank)
    on_device = torch.tensor(slots, device=like.device)
    return AdapterBatch(on_device, weights, weights.view(torch.int64), entries, rank)


def lora_trial(
    normal: Callable[..., Tensor], inputs: int, outputs: int, widths: tuple[int, ...], *, one_hot: bool
) -> Callable[[Kernels], Sequence[Tensor]]:
    """`normal` makes a random tensor of the shape that it is given."""
    site, before = Site(1, inputs, outputs, widths), normal(len(_SLOTS), outputs)
    batch = random_batch(site, _SLOTS, _RANKS, before)
    # Slot 4's adapter leaves the first segment alone.
    batch.tables[3, LORA_FIELDS : 2 * LORA_FIELDS] = 0
    ids = torch.arange(len(_SLOTS), device=before.device) * 7919 % inputs
    x = ids if one_hot else normal(len(_SLOTS), inputs)
    # What an update is added to must not be so large that it hides a wrong one.
    before *= 2 * _SPREAD**2 * math.sqrt(1 if one_hot else inputs)

    def trial(kernels: Kernels) -> list[Tensor]:
        out = before.clone()
        kernels.lora(batch)(out, x, site)
        # A row of a few numbers, such as a shared expert's gate, may cancel to less than its rounding error.
        return [out if outputs >= _LEAST_VECTOR else out.flatten()]

    return trial
