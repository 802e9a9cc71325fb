"""Packs a step's chunks into one array of integers, which reaches the device in one transfer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from hotseat_engine.contract import Windows
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.layers.step import Inputs
from hotseat_engine.scheduler.batch import ScheduledChunk, TileSpan
from hotseat_engine.worker.execution.shapes import Shape


class FeatureRows(NamedTuple):
    """The rows that a step takes from the features of one tile."""

    key: bytes
    rows: slice


class _TileRun(NamedTuple):
    """The part of a tile that lies in a chunk."""

    span: TileSpan
    # Which of the tile's tokens those are, where they are among the step's, and the rest of the chunk.
    own: slice
    rows: slice
    rest: slice


@dataclass(frozen=True)
class Packed:
    """A step's `Inputs` while they are still on the host."""

    # All fields one after another, as int64. Those whose length varies within a shape come last.
    data: np.ndarray
    # Where each field lies in `data`.
    fields: dict[str, slice]
    decodes: int
    longest_query: int
    width: int
    adapted: bool
    # Where each chunk's tokens begin among the step's.
    firsts: list[int]
    # The features for the tokens at `image_rows`, in their order.
    features: list[FeatureRows]

    def inputs(self, data: Tensor, fed: Tensor | None = None) -> Inputs:
        """Returns views of `data`, the copy on the device. Steps of the same shape get the same views.

        `fed` holds tokens that were sampled on the device, and overwrites the step's first tokens.
        """
        fields = {name: data[where] for name, where in self.fields.items()}
        if fed is not None:
            fields["tokens"][: len(fed)].copy_(fed)
        return Inputs(
            **fields,
            decodes=self.decodes,
            longest_query=self.longest_query,
            width=self.width,
            adapted=self.adapted,
        )


def pack(
    chunks: list[ScheduledChunk],
    decoder: Decoder,
    blocks: int,
    *,
    drafter: bool = False,
    shape: Shape | None = None,
) -> Packed:
    """Packs the chunks, with decodes first. `blocks` is the number of blocks that are mapped.

    `logit_rows` keeps the order of `chunks`: first the tokens to sample from, and then those with `targets`.
    A chunk that samples has a row for the token before its drafts, and one for each draft. With a graph's
    `shape`, the step is padded to that.
    """
    size, state_blocks = decoder.block_size, 0 if drafter else decoder.plan.state_blocks
    windows, width = decoder.plan.windows, 1 + decoder.spec.draft_tokens
    has_full = not (windows and windows.only)
    # Only a prefill's tokens can see those after them, as an image's may.
    is_prefill = [len(chunk.tokens) > (1 if chunk.spans else width) for chunk in chunks]
    if shape:
        padding = shape.padding(sum([len(chunk.tokens) for chunk in chunks]), width)
        chunks = chunks + [ScheduledChunk([0] * count, 0, [0] * count, None) for count in padding]
        is_prefill += [shape.prefills > 0] * len(padding)
    order, decodes = np.argsort(is_prefill, kind="stable"), is_prefill.count(False)
    tokens, tables, states = array("q"), array("q"), array("q")
    counts, lengths, table_starts = [], [], []
    for chunk in (ordered := [chunks[i] for i in order.tolist()]):
        count = len(chunk.tokens)
        length = chunk.start + count
        if not 0 <= chunk.start < length or (has_full and length > len(chunk.blocks) * size):
            raise ValueError(f"positions {chunk.start} to {length} are not within {len(chunk.blocks)} blocks")
        if chunk.drafts and not 0 < chunk.drafts <= min(count - 1, decoder.spec.draft_tokens):
            raise ValueError(f"{chunk.drafts} drafts are more than the chunk or the model has room for")
        if state_blocks:
            states.extend(_state(chunk, state_blocks))
        counts.append(count)
        lengths.append(length)
        table_starts.append(len(tables))
        tables.extend(chunk.blocks[: -(-length // size)])
        tokens.fromlist(chunk.tokens)

    def in_slots(values: ArrayLike) -> np.ndarray:
        """Takes a value or a row for each sequence, and gives a graph's empty slots zeros."""
        own = np.asarray(values)
        if not shape:
            return own
        slots = np.zeros((shape.decodes + shape.prefills, *own.shape[1:]), np.int64)
        slots[:decodes], slots[shape.decodes :][: len(own) - decodes] = own[:decodes], own[decodes:]
        return slots

    block_ids = _checked(tables, blocks, "block")
    query_starts = np.array(list(accumulate(counts, initial=0)))
    # For each token, the index of its chunk in `ordered`.
    owners = np.arange(len(chunks)).repeat(counts)
    positions = np.arange(len(tokens)) + (lengths - query_starts[1:])[owners]
    firsts = query_starts[order.argsort()].tolist()
    adapters = [chunk.adapter for chunk in ordered]
    arrays: dict[str, list[int] | np.ndarray] = {
        "tokens": _checked(tokens, decoder.spec.vocab_size, "token"),
        "positions": positions,
        "blocks": block_ids[np.array(table_starts)[owners] + positions // size] if has_full else [],
        "adapters": np.array(adapters)[owners],
        "long": np.array([chunk.long for chunk in ordered])[owners],
        "lengths": in_slots(lengths),
        "query_starts": np.append(0, in_slots(counts).cumsum()) if shape else query_starts,
        "table_starts": in_slots(table_starts),
        "drafts": [],
        "state_tables": [],
    }
    if states:
        arrays["drafts"] = in_slots([chunk.drafts for chunk in ordered])
        arrays["state_tables"] = in_slots(_checked(states, blocks, "block").reshape(-1, state_blocks)).ravel()
    if windows:
        entries, offsets = _window_entries(ordered, windows, size)
        # These tables come after that of full attention, one after another.
        by_table = _checked(entries, blocks, "block").reshape(-1, windows.tables).T
        bases = len(block_ids) + np.arange(windows.tables)[:, None] * by_table.shape[1]
        arrays["window_blocks"] = by_table[:, np.array(offsets)[owners] + positions // size].ravel()
        in_table = in_slots(offsets)
        arrays["window_starts"] = (bases + np.append(in_table, np.zeros(len(in_table) % 2, np.int64))).ravel()
        block_ids = np.concatenate((block_ids, by_table.ravel()))
    runs = _tile_runs(chunks, firsts) if decoder.spec.tower else []
    if decoder.spec.has_mrope:
        shifts = np.array([chunk.rope_shift for chunk in ordered])[owners]
        arrays["rope_positions"] = _rope_positions(runs, positions, shifts)
    # A drafter sees the placeholders, and not the images. A step with these fields replays no graph.
    features = [] if drafter else [FeatureRows(run.span.key, run.own) for run in runs]
    if features:
        arrays["image_rows"] = np.concatenate([np.r_[run.rows] for run in runs])
        if decoder.spec.whole_tiles:
            arrays["last_seen"] = _last_seen(runs, positions)
    arrays["tables"], arrays["logit_rows"] = block_ids, _logit_rows(chunks, firsts)
    longest = max(counts)
    if shape:
        decodes, longest = shape.decodes, shape.tokens if shape.prefills else width
    return Packed(*_joined(arrays), decodes, longest, width, any(adapters), firsts, features)


def packed_size(decoder: Decoder, shape: Shape, max_model_len: int) -> int:
    """The most numbers that `pack` needs for a step of this shape."""
    plan, size, slots = decoder.plan, decoder.block_size, shape.decodes + shape.prefills
    fields, entries = 11 + 3 * decoder.spec.has_mrope, -(-max_model_len // size)
    per_slot = plan.state_blocks
    if windows := plan.windows:
        fields += 3 * windows.tables
        per_slot += windows.tables * (windows.behind + 2)
    # A field has a number for each token or for each slot, and may have one more, and one of padding. The
    # tables of the padding, and what chunks add to their windows, count as such fields.
    return fields * (max(shape.tokens, slots) + 2) + shape.decodes * entries + slots * per_slot


def _joined(arrays: dict[str, list[int] | np.ndarray]) -> tuple[np.ndarray, dict[str, slice]]:
    """Puts the arrays one after another, and says where each lies."""
    # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
    starts = list(accumulate((len(each) + len(each) % 2 for each in arrays.values()), initial=0))
    data = np.zeros(starts.pop(), dtype=np.int64)
    fields = {}
    for (name, values), start in zip(arrays.items(), starts, strict=True):
        fields[name] = slice(start, start + len(values))
        data[fields[name]] = values
    # A graph keeps this view for steps whose tables are longer.
    fields["tables"] = slice(fields["tables"].start, None)
    return data, fields


def _logit_rows(chunks: list[ScheduledChunk], firsts: list[int]) -> list[int]:
    sampled: list[int] = []
    scored: list[int] = []
    for chunk, first in zip(chunks, firsts, strict=True):
        if chunk.sampling:
            stop = first + len(chunk.tokens)
            sampled += range(stop - 1 - chunk.drafts, stop) if chunk.drafts else (stop - 1,)
        if chunk.targets:
            scored += range(first, first + len(chunk.targets))
    return sampled + scored


def _tile_runs(chunks: list[ScheduledChunk], firsts: list[int]) -> list[_TileRun]:
    runs = []
    for chunk, first in zip(chunks, firsts, strict=True):
        for span in chunk.spans:
            begin, end = max(span.start, chunk.start), min(span.stop, chunk.start + len(chunk.tokens))
            rows = slice(first + begin - chunk.start, first + end - chunk.start)
            own = slice(begin - span.start, end - span.start)
            runs.append(_TileRun(span, own, rows, slice(rows.stop, first + len(chunk.tokens))))
    return runs


def _rope_positions(runs: list[_TileRun], positions: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """M-RoPE's times, rows and columns. A token of text has the same position on all three axes."""
    axes = np.tile(positions + shifts, (3, 1))
    for span, own, rows, rest in runs:
        axes[:, rows] = span.rope_start
        axes[1:, rows] += np.divmod(np.r_[own], span.columns)
        axes[:, rest] = positions[rest] + span.rope_shift
    return axes.ravel()


def _last_seen(runs: list[_TileRun], positions: np.ndarray) -> np.ndarray:
    last_seen = positions.copy()
    for run in runs:
        last_seen[run.rows] = run.span.stop - 1
        if positions[run.rows.stop - 1] < run.span.stop - 1:
            raise ValueError(f"a chunk ends within the tile at {run.span.start}, which cannot be split")
    return last_seen


def _window_entries(
    chunks: list[ScheduledChunk], windows: Windows, size: int
) -> tuple["array[int]", list[int]]:
    """The blocks that the chunks' tokens see through their windows, in the order of a `WindowTable`.

    Also returns where in one table each chunk's entry for position 0 would be, which may be before its start.
    """
    entries, offsets, tables = array("q"), [], windows.tables
    for chunk in chunks:
        length = chunk.start + len(chunk.tokens)
        first, stop = max(chunk.start // size - windows.behind, 0), -(-length // size)
        offsets.append(len(entries) // tables - first)
        window = chunk.window
        if window and window.first <= first and stop <= window.first + len(window.blocks) // tables:
            entries.extend(window.blocks[(first - window.first) * tables : (stop - window.first) * tables])
        elif not window and chunk.blocks and chunk.blocks[0] == 0:
            # Padding and probes lie in block 0.
            entries.extend([0] * ((stop - first) * tables))
        else:
            raise ValueError(f"the windows of positions {chunk.start} to {length} lack blocks")
    return entries, offsets


def _state(chunk: ScheduledChunk, blocks: int) -> Sequence[int]:
    """The blocks of a chunk's recurrent state. Padding and probes lie in block 0, and so does their state."""
    if not chunk.state and chunk.blocks[0] == 0:
        return [0] * blocks
    if len(chunk.state) != blocks:
        raise ValueError(f"a state has {blocks} blocks, not {len(chunk.state)}")
    return chunk.state


def _checked(values: "array[int]", limit: int, kind: str) -> np.ndarray:
    """Checks each index, since on a GPU one out of range would break the CUDA context for every request."""
    indices = np.frombuffer(values, np.int64)
    if values and (indices.min() < 0 or indices.max() >= limit):
        stray = next(value for value in values if not 0 <= value < limit)
        raise ValueError(f"{kind} {stray} is out of range: there are {limit}")
    return indices
