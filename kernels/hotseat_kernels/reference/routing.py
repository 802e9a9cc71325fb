"""The choice of each token's experts, in plain torch."""

import torch
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Choices, Routing


def route(logits: Tensor, routing: Routing) -> Choices:
    if routing.correction is None:
        shares, chosen = logits.softmax(1, dtype=torch.float32).topk(routing.top_k, sorted=False)
    else:
        scores = logits.float().sigmoid()
        merits = _in_best_groups(scores + routing.correction, routing)
        chosen = merits.topk(routing.top_k, sorted=False).indices
        shares = scores.gather(1, chosen)
    if routing.normalized:
        # Every sigmoid may have underflowed.
        shares = shares / shares.sum(1, keepdim=True).add_(1e-20)
    if routing.scales is not None:
        shares = shares * routing.scales[chosen]
    per_expert = chosen.numel() / logits.shape[1]
    return Choices(chosen.int().sub_(routing.first), shares.mul_(routing.scale), per_expert)


def _in_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    """Rules out the experts of the other groups."""
    if routing.top_groups == routing.groups:
        return merits
    grouped = merits.view(-1, routing.groups, merits.shape[1] // routing.groups)
    totals = grouped.topk(2, sorted=False).values.sum(2)
    best = totals.topk(routing.top_groups, sorted=False).indices
    ruled_out = torch.ones_like(totals, dtype=torch.bool).scatter_(1, best, False)
    return grouped.masked_fill_(ruled_out.unsqueeze(2), -torch.inf).flatten(1)
