"""Drafts from a model: a small one of its own, or a head that goes on from the target's final states.

Which passes run depends only on the inputs, and never on a sampled token, so the ranks stay in step.
"""

import torch
from torch import Tensor

from hotseat_engine.scheduler.batch import DraftInput, ScheduledChunk
from hotseat_engine.worker.execution.model import LoadedModel
from hotseat_engine.worker.sampling.sampler import sample


def draft(model: LoadedModel, draft_inputs: list[DraftInput]) -> list[list[int]]:
    """Returns the drafts that each input wants. Call it right after their step, whose states it may need."""
    assert model.decoder.spec.drafter is not None
    role = model.decoder.spec.drafter.role
    drafts: list[list[int]] = [[] for _ in draft_inputs]
    chunks, states = _first_pass(model, role, draft_inputs)
    while chunks:
        logits, states = model.draft(list(chunks.values()), states)
        drafting = [index for index, chunk in chunks.items() if chunk.sampling]
        if not drafting:
            break
        # It uses the target's seed and position, so a drafter with the same logits samples the same tokens.
        samplings = [draft_inputs[index].sampling for index in drafting]
        positions = [draft_inputs[index].end + len(drafts[index]) for index in drafting]
        for index, token in zip(drafting, sample(logits, samplings, positions, model.kernels), strict=True):
            # Where the logits are not numbers, any real token is as good a guess.
            drafts[index].append(token or 0)
        rows = [row for row, index in enumerate(drafting) if len(drafts[index]) < draft_inputs[index].wanted]
        going = [drafting[row] for row in rows]
        chunks = {index: _next(chunks[index], drafts[index][-1], role) for index in going}
        states = None if role == "model" or states is None else states[rows]
    return drafts


def _first_pass(
    model: LoadedModel, role: str, draft_inputs: list[DraftInput]
) -> tuple[dict[int, ScheduledChunk], Tensor | None]:
    """Returns the first pass's chunks and states. It updates the drafter's KV even if no draft is wanted."""
    chunks, states = {}, []
    for index, draft_input in enumerate(draft_inputs):
        tokens, wanted = draft_input.tokens, draft_input.wanted
        if role == "model":
            chunks[index] = _chunk(draft_input, tokens if wanted else tokens[:-1], draft_input.start)
        elif role == "mtp" or wanted:
            # Each state goes with the token that followed it. An assistant has no KV, so the last will do.
            skipped = 0 if role == "mtp" else len(tokens) - 2
            chunks[index] = _chunk(draft_input, tokens[skipped + 1 :], draft_input.start + skipped)
            states.append(model.states(draft_input.chunk_index)[skipped : len(tokens) - 1])
    return chunks, torch.cat(states) if states else None


def _chunk(draft_input: DraftInput, tokens: list[int], start: int) -> ScheduledChunk:
    sampling = draft_input.sampling if draft_input.wanted else None
    chunk = ScheduledChunk(
        tokens, start, draft_input.blocks, sampling, window=draft_input.window, long=draft_input.long
    )
    return _after_tiles(chunk, draft_input)


def _next(chunk: ScheduledChunk, token: int, role: str) -> ScheduledChunk:
    """Returns the chunk that decodes a draft token."""
    # An assistant attends to the target's KV, which its own drafts are not in, so its position stays.
    start = chunk.start if role == "assistant" else chunk.start + len(chunk.tokens)
    decode = ScheduledChunk(
        [token], start, chunk.blocks, chunk.sampling, window=chunk.window, long=chunk.long
    )
    return _after_tiles(decode, chunk)


def _after_tiles(chunk: ScheduledChunk, earlier: ScheduledChunk | DraftInput) -> ScheduledChunk:
    """Gives a chunk its place among the tiles, from a run of the same sequence that starts no later."""
    passed = [span for span in earlier.spans if span.stop <= chunk.start]
    chunk.spans = earlier.spans[len(passed) :]
    chunk.rope_shift = passed[-1].rope_shift if passed else earlier.rope_shift
    return chunk
