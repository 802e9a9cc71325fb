"""Packs a step's pieces into one array of integers, which reaches the device in one transfer."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.core.batch import Piece
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.layers.step import Inputs


@dataclass(frozen=True)
class Packed:
    # int64, on the host: the fields one after another, and last the tables, whose length varies.
    data: Tensor
    # Where each field lies in `data`.
    fields: dict[str, slice]
    decodes: int
    longest_query: int
    # Where each piece's tokens lie among the step's.
    spans: list[slice]

    def inputs(self, data: Tensor, fed: Tensor | None = None) -> Inputs:
        """Views of `data`, a copy on the device. Steps with the same counts get the same views.

        `fed` is written over the first tokens.
        """
        fields = {name: data[where] for name, where in self.fields.items()}
        if fed is not None:
            fields["tokens"][: len(fed)].copy_(fed)
        return Inputs(**fields, decodes=self.decodes, longest_query=self.longest_query)


def pack(pieces: list[Piece], decoder: Decoder, blocks: int, *, drafter: bool = False) -> Packed:
    """Puts decodes first. Picks keep the order of `pieces`: those that sample, and then the targets'.

    A piece that samples has a pick for the token before its drafts, and for each of them.
    """
    size, state_blocks = decoder.block_size, 0 if drafter else decoder.plan.state_blocks
    order = sorted(range(len(pieces)), key=lambda i: len(pieces[i].tokens) > 1)
    tokens: list[int] = []
    tables: list[int] = []
    states: list[int] = []
    lengths, query_starts, table_starts, stops = [], [0], [], {}
    for i in order:
        piece = pieces[i]
        length = piece.start + len(piece.tokens)
        if not 0 <= piece.start < length <= len(piece.blocks) * size:
            raise ValueError(f"positions {piece.start} to {length} are not within {len(piece.blocks)} blocks")
        if not 0 <= piece.drafts <= min(len(piece.tokens) - 1, decoder.spec.draft_tokens):
            raise ValueError(f"{piece.drafts} drafts are more than the piece or the model has room for")
        if state_blocks:
            states += _state(piece, state_blocks)
        lengths.append(length)
        table_starts.append(len(tables))
        tables += piece.blocks[: -(-length // size)]
        tokens += piece.tokens
        query_starts.append(len(tokens))
        stops[i] = len(tokens)

    token_ids = _checked(tokens, decoder.spec.vocab_size, "token")
    block_ids = _checked(tables, blocks, "block")
    counts = np.diff(query_starts)
    positions = np.arange(len(tokens)) + np.repeat(np.subtract(lengths, query_starts[1:]), counts)
    own_blocks = block_ids[np.repeat(table_starts, counts) + positions // size]
    spans = [slice(stops[i] - len(piece.tokens), stops[i]) for i, piece in enumerate(pieces)]
    picks: list[int] = []
    for piece, span in zip(pieces, spans, strict=True):
        picks += range(span.stop - 1 - piece.drafts, span.stop) if piece.sampling else ()
    for piece, span in zip(pieces, spans, strict=True):
        picks += range(span.start, span.start + len(piece.targets))
    arrays: dict[str, list[int] | np.ndarray] = {
        "tokens": token_ids,
        "positions": positions,
        "blocks": own_blocks,
        "picks": picks,
        "lengths": lengths,
        "query_starts": query_starts,
        "table_starts": table_starts,
        "drafts": [pieces[i].drafts for i in order] if states else [],
        "state_tables": _checked(states, blocks, "block") if states else [],
        "tables": block_ids,
    }
    # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
    starts = list(accumulate((len(array) + len(array) % 2 for array in arrays.values()), initial=0))
    data = np.zeros(starts.pop(), dtype=np.int64)
    fields = {}
    for (name, array), start in zip(arrays.items(), starts, strict=True):
        fields[name] = slice(start, start + len(array))
        data[fields[name]] = array
    fields["tables"] = slice(starts[-1], None)
    return Packed(torch.from_numpy(data), fields, int((counts == 1).sum()), int(counts.max()), spans)


def capacity(tokens: int, table_entries: int) -> int:
    """The most that `pack` needs for a step: eight fields with their padding, and all tables."""
    return 8 * (tokens + 2) + table_entries + 2


def _state(piece: Piece, blocks: int) -> list[int]:
    """Padding and probes, which lie in block 0, have their state there too."""
    if not piece.state and piece.blocks[0] == 0:
        return [0] * blocks
    if len(piece.state) != blocks:
        raise ValueError(f"a state has {blocks} blocks, not {len(piece.state)}")
    return piece.state


def _checked(values: list[int], limit: int, kind: str) -> np.ndarray:
    """On a GPU a stray index would poison the context, and with it every other request."""
    array = np.array(values, dtype=np.int64)
    if array.min() < 0 or array.max() >= limit:
        stray = next(value for value in values if not 0 <= value < limit)
        raise ValueError(f"{kind} {stray} is out of range: there are {limit}")
    return array
