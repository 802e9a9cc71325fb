"""The sizes to which steps are padded, so that a few CUDA graphs serve them all.

A chunk is a *decode* if it has at most `width` tokens: one, and as many drafts as the model may have. Any
longer chunk is a *prefill*. A graph has a number of slots for each kind, and those that are unused are empty.
"""

from typing import NamedTuple

from hotseat_engine.models.footprint import GRAPH_TOKENS
from hotseat_engine.scheduler.batch import ScheduledChunk

# Up to 64 tokens a step is bound by memory, so its padding costs next to nothing.
_DECODE_SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, GRAPH_TOKENS, 32))
_MIXED_SIZES = (16, 32, *range(64, GRAPH_TOKENS, 64))
# Every slot for a prefill costs scratch memory and idle programs, in every step that replays the graph.
_MOST_PREFILLS = 16
# With drafts a full batch may fall short of its size, and so a graph of decodes has these slots to spare.
_PADDING_SLOTS = 16


class Shape(NamedTuple):
    """A step's numbers of tokens, decodes and prefills. For a graph, they are those that it has room for."""

    tokens: int
    decodes: int
    prefills: int = 0

    @classmethod
    def of(cls, chunks: list[ScheduledChunk], width: int) -> "Shape":
        counts = [len(chunk.tokens) for chunk in chunks]
        prefills = len([count for count in counts if count > width])
        return cls(sum(counts), len(counts) - prefills, prefills)

    def holds(self, step: "Shape", width: int) -> bool:
        """Whether the step fits, and the slots that it leaves have room for the padding."""
        if step.tokens > self.tokens or step.decodes > self.decodes:
            return False
        if self.prefills:
            return step.prefills < self.prefills
        return not step.prefills and self.tokens - step.tokens <= (self.decodes - step.decodes) * width

    def padding(self, tokens: int, width: int) -> list[int]:
        """Returns the lengths of the sequences that pad a step of `tokens`: one prefill, or else decodes."""
        spare, longest = self.tokens - tokens, self.tokens if self.prefills else width
        return [min(longest, spare - done) for done in range(0, spare, longest)]


def graph_shapes(max_num_seqs: int, max_tokens: int, width: int) -> list[Shape]:
    """Returns the shapes of a model's graphs, from the cheapest on. Mixed steps have those with prefills."""
    largest = min(max_tokens, GRAPH_TOKENS)
    shapes = [
        Shape(tokens, min(tokens, max_num_seqs + _PADDING_SLOTS))
        for tokens in _up_to(min(largest, max_num_seqs * width), _DECODE_SIZES)
    ]
    for tokens in _up_to(largest, _MIXED_SIZES):
        if prefills := min(tokens // (width + 1), max_num_seqs, _MOST_PREFILLS):
            # One more slot is for the padding.
            shapes.append(Shape(tokens, min(tokens, max_num_seqs), prefills + 1))
    return sorted(shapes, key=lambda shape: (shape.tokens, shape.prefills))


def _up_to(largest: int, sizes: tuple[int, ...]) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]
