"""Drafts from a model: a small one of its own, or a head that goes on from the target's final states.

What runs depends on the stretches alone, and never on a pick, so that ranks cannot fall out of step.
"""

import torch
from torch import Tensor

from hotseat_engine.scheduler.batch import Piece, Stretch
from hotseat_engine.worker.execution.model import Model
from hotseat_engine.worker.sampling.sampler import sample


def draft(model: Model, stretches: list[Stretch]) -> list[list[int]]:
    """The drafts that each stretch wants. Call it right after their step."""
    assert model.decoder.spec.drafter is not None
    role = model.decoder.spec.drafter.role
    drafts: list[list[int]] = [[] for _ in stretches]
    pieces, states = _first_pass(model, role, stretches)
    while pieces:
        logits, states = model.draft(list(pieces.values()), states)
        drafting = [index for index, piece in pieces.items() if piece.sampling]
        if not drafting:
            break
        # With the target's own noise, a drafter that has its distribution also has its tokens.
        samplings = [stretches[index].sampling for index in drafting]
        positions = [stretches[index].end + len(drafts[index]) for index in drafting]
        for index, token in zip(drafting, sample(logits, samplings, positions), strict=True):
            # Where the logits are not numbers, any real token is as good a guess.
            drafts[index].append(token or 0)
        rows = [row for row, index in enumerate(drafting) if len(drafts[index]) < stretches[index].wanted]
        going = [drafting[row] for row in rows]
        pieces = {index: _next(pieces[index], drafts[index][-1], role) for index in going}
        states = None if role == "model" or states is None else states[rows]
    return drafts


def _first_pass(model: Model, role: str, stretches: list[Stretch]) -> tuple[dict[int, Piece], Tensor | None]:
    """It brings the drafter's KV up to the target's, also where no draft is wanted."""
    pieces, states = {}, []
    for index, stretch in enumerate(stretches):
        tokens, sampling = stretch.tokens, stretch.sampling if stretch.wanted else None
        if role == "model":
            pieces[index] = Piece(
                tokens if sampling else tokens[:-1], stretch.start, stretch.blocks, sampling
            )
        elif role == "mtp" or sampling:
            # Each state goes with the token that followed it. An assistant has no KV, so the last will do.
            skipped = 0 if role == "mtp" else len(tokens) - 2
            pieces[index] = Piece(tokens[skipped + 1 :], stretch.start + skipped, stretch.blocks, sampling)
            states.append(model.states(stretch.piece)[skipped : len(tokens) - 1])
    return pieces, torch.cat(states) if states else None


def _next(piece: Piece, token: int, role: str) -> Piece:
    """An assistant attends to the target's KV, which its own drafts are not in, so it stays where it is."""
    start = piece.start if role == "assistant" else piece.start + len(piece.tokens)
    return Piece([token], start, piece.blocks, piece.sampling)
