"""Chooses each token's experts from its router's logits. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Choices, Routing


@triton.jit
def _ranks(values: tl.tensor, allowed: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Numbers the `COUNT` highest allowed values from 0, and the rest -1. The lower id wins a tie."""
    ranks = tl.full(values.shape, -1, tl.int32)
    for rank in range(COUNT):
        free = allowed & (ranks < 0)
        best = free & (values == tl.max(tl.where(free, values, -float("inf"))))
        ranks = tl.where(best & (ids == tl.min(tl.where(best, ids, 2**30))), rank, ranks)
    return ranks


@triton.jit
def _route(
    logits: tl.tensor,
    correction: tl.tensor | None,
    scales: tl.tensor | None,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """The experts lie in a row for each group."""
    SIZE: tl.constexpr = EXPERTS // GROUPS
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, triton.next_power_of_2(SIZE))
    ids = groups[:, None] * SIZE + members[None, :]
    allowed = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    merits = tl.load(logits + token * EXPERTS + ids, allowed, -float("inf")).to(tl.float32)
    if correction is None:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(merits)
        merits = scores + tl.load(correction + ids, allowed, 0.0)
    # A graph's padding may hold NaN, and must still choose `TOP_K` different experts.
    merits = tl.where(allowed & (merits == merits), merits, -float("inf"))
    if TOP_GROUPS < GROUPS:
        highest, where = tl.max(merits, 1, return_indices=True)
        second = tl.max(tl.where(members[None, :] == where[:, None], -float("inf"), merits), 1)
        allowed &= (_ranks(highest + second, groups < GROUPS, groups, TOP_GROUPS) >= 0)[:, None]
    ranks = _ranks(merits, allowed, ids, TOP_K)
    taken = ranks >= 0
    if NORMALIZED:
        # Every sigmoid may have underflowed.
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + ids, allowed, 0.0).to(tl.float32)
    tl.store(chosen + token * TOP_K + ranks, ids - FIRST, taken)
    tl.store(shares + token * TOP_K + ranks, scores * SCALE, taken)


def route(logits: Tensor, routing: Routing) -> Choices:
    tokens, count = logits.shape
    chosen = logits.new_empty(tokens, routing.top_k, dtype=torch.int32)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    # Groups that rule nothing out need not be equal.
    groups = (routing.groups, routing.top_groups) if routing.top_groups < routing.groups else (1, 1)
    # A warp has registers for 512 experts.
    _route[(tokens,)](
        logits, routing.correction, routing.scales, chosen, shares, count, routing.first, routing.top_k,
        routing.normalized, *groups, routing.scale,
        num_warps=triton.next_power_of_2(triton.cdiv(count, 512)),
    )  # fmt: skip
    return Choices(chosen, shares, chosen.numel() / count)
