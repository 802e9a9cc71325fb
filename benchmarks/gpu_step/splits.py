"""Counts how the decode kernel shares out a step's keys, by running its plan in Triton's interpreter.

Triton reads `TRITON_INTERPRET=1` as it is imported, so this needs a process of its own.
"""

from itertools import accumulate
from typing import NamedTuple

import torch

from hotseat_kernels.interface.attention import Paging
from hotseat_kernels.triton import splits
from hotseat_kernels.triton.attention import decode_tiles

# The attention shape of Llama-3-8B.
HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 8, 128, 16
# Each sequence's new tokens and its length.
STEPS = {
    "1 decode at 100,000 and 127 at 200": [(1, 100_000)] + [(1, 200)] * 127,
    "128 decodes at 1,000": [(1, 1000)] * 128,
    "1 decode with 3 drafts at 8,192": [(4, 8192)],
    "1 decode with 32 drafts at 8,192": [(33, 8192)],
}


class Shares(NamedTuple):
    # The programs that have keys, and the most keys that one of them has.
    programs: int
    longest: int
    # The keys that all programs read, over those that the step must read.
    reads: float
    scratch_bytes: int


def plan_of(sequences, heads=HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, width=None):
    """Returns the plan for these decodes, and a program's tile."""
    counts, lengths = zip(*sequences, strict=True)
    *table_starts, blocks = accumulate((-(-length // BLOCK_SIZE) for length in lengths), initial=0)
    fields = map(torch.tensor, (lengths, [0, *accumulate(counts)], table_starts, [0] * blocks))
    width = width or max(counts)
    paging = Paging(*fields, len(counts), width, BLOCK_SIZE, BLOCK_SIZE, width=width)
    programs, tile = decode_tiles(torch.empty(0, heads, head_dim, dtype=torch.bfloat16), kv_heads, width)
    return splits.plan(paging, programs, tile), tile


def shares(sequences):
    plan, tile = plan_of(sequences)
    counts, keys = plan.splits[:, 0], plan.splits[:, 5] - plan.splits[:, 4]
    row_tiles = -(-counts * (HEADS // KV_HEADS) // tile.rows)
    return Shares(
        programs=KV_HEADS * int(row_tiles.sum()),
        longest=int(keys.max()),
        reads=int((keys * row_tiles).sum()) / sum(length for _, length in sequences),
        scratch_bytes=plan.slots * HEADS * (HEAD_DIM + 1) * 4,
    )


def main():
    print("| Llama-3-8B's decode kernel | Programs | The longest one's keys | Reads of a key | Scratch, MB |")
    print("| --- " * 5 + "|")
    for name, sequences in STEPS.items():
        programs, longest, reads, scratch_bytes = shares(sequences)
        print(f"| {name} | {programs:,} | {longest:,} | {reads:.0f} | {scratch_bytes / 1e6:.1f} |")


if __name__ == "__main__":
    main()
