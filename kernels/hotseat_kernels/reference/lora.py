"""The low-rank updates of LoRA adapters, in plain torch, and the grouping of tokens that fast kernels use."""

import torch
from torch import Tensor

from hotseat_kernels.interface.linear import LORA_FIELDS, AdapterBatch, Site

# This many tokens are updated at a time, which bounds the scratch space.
_AT_ONCE = 128


class Lora:
    def __init__(self, batch: AdapterBatch) -> None:
        tables = batch.tables[:, : batch.entries * LORA_FIELDS].view(len(batch.tables), -1, LORA_FIELDS)
        self._groups = [
            (batch.weights[slot - 1], tables[slot - 1].tolist(), (batch.slots == slot).nonzero().flatten())
            for slot in set(batch.slots.tolist()) - {0}
        ]

    def __call__(self, out: Tensor, x: Tensor, site: Site) -> None:
        for weights, table, tokens in self._groups:
            for first, width, rank, a, b in table[site.entry : site.entry + len(site.widths)]:
                if not rank:
                    continue
                down = weights.narrow(0, a, rank * site.inputs).view(rank, site.inputs)
                up = weights.narrow(0, b, rank * width).view(rank, width)
                for rows in torch.split(tokens, _AT_ONCE):
                    low = x[rows] @ down.T if x.is_floating_point() else down.T[x[rows]]
                    out[rows, first : first + width] += low @ up


def token_tiles(batch: AdapterBatch, rows: int) -> Tensor:
    """Groups the tokens that have an adapter into [tiles, rows], with one adapter in each tile.

    A tile is filled from its start, and -1 stands for no token. There are as many tiles as any step of this
    size can need, so nothing is read on the host.
    """
    slots, count = batch.slots, len(batch.weights)
    size = (len(slots) // rows + min(count, len(slots))) * rows
    own = torch.arange(1, count + 1, device=slots.device).unsqueeze(1) == slots
    room = (own.sum(1) + rows - 1) // rows * rows
    places = (own * (own.cumsum(1) + (room.cumsum(0) - room - 1).unsqueeze(1))).sum(0)
    # The tokens without an adapter all go to one spare place.
    tokens = slots.new_full((size + 1,), -1)
    tokens.scatter_(0, places.masked_fill_(slots == 0, size), torch.arange(len(slots), device=slots.device))
    return tokens[:size].view(-1, rows)
