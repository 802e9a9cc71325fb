"""What passes between the scheduler and the runner in one step."""

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hotseat_engine.ipc.messages import Logprobs, Pixels, SamplingParams

if TYPE_CHECKING:
    Blocks = Sequence[int]
    MutableBlocks = MutableSequence[int]
else:
    # Block tables reach the other ranks as bytes, which msgspec decodes only for a field of any type.
    Blocks = MutableBlocks = Any


class WindowTable(NamedTuple):
    """The blocks that a sequence still has for its layers with a sliding window."""

    # The index in the sequence of the first block's positions.
    first: int
    # For each block's positions from there on, one block for each of the model's window tables.
    blocks: MutableBlocks


class TileSpan(NamedTuple):
    """The positions that a tile of an image takes in a sequence."""

    # The name of its features.
    key: bytes
    start: int
    rows: int
    columns: int
    # With M-RoPE, this is the RoPE position of its first token.
    rope_start: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def rope_shift(self) -> int:
        """What M-RoPE adds to the positions of the text after it. A tile counts as its longer side."""
        return self.rope_start + max(self.rows, self.columns) - self.stop


class TowerLayer(NamedTuple):
    """One layer of the vision tower over one tile. Only the first, number 0, has the pixels."""

    key: bytes
    number: int
    pixels: Pixels | None


# Treat it as frozen. A frozen dataclass takes four times as long to make, and a step makes one a sequence.
@dataclass(slots=True)
class ScheduledChunk:
    """The tokens that one sequence computes in a step. They sit at positions `start` onwards."""

    tokens: list[int]
    start: int
    # The sequence's blocks for full attention, in order, covering at least `start + len(tokens)` positions.
    blocks: Blocks
    # This is None while more of the prompt is to come, so that no token is sampled.
    sampling: SamplingParams | None
    # If the prompt is scored, these are the tokens to score: `targets[i]` is the one after `tokens[i]`.
    targets: Sequence[int] = ()
    # How many of the last `tokens` are drafts. The next chunk may start at any of them, or after them all.
    drafts: int = 0
    # The blocks of the sequence's recurrent state, if the model has one.
    state: Blocks = ()
    # The slot of the sequence's LoRA adapter, or 0 for the base model.
    adapter: int = 0
    # This is None unless the model keeps only the windows of some layers.
    window: WindowTable | None = None
    # True if the sequence has outgrown the model's `rope_switch`.
    long: bool = False
    # The tiles that have a token in the chunk, and the `rope_shift` of the last that has ended before it.
    spans: Sequence[TileSpan] = ()
    rope_shift: int = 0


class StepOutput(NamedTuple):
    """All that a step has produced."""

    # One for each chunk that samples. None means that its logits were not numbers, or its grammar failed.
    tokens: list[int | None]
    # By request, for those that ask for logprobs: the score of the new token, and those of a chunk's targets.
    scores: dict[int, Logprobs]
    prompt_scores: dict[int, list[Logprobs]]


@dataclass(frozen=True, slots=True)
class DraftInput:
    """The tokens that a step has confirmed for one sequence, from which a drafter goes on."""

    # The sequence's place among the step's chunks.
    chunk_index: int
    # From position `start` on, these are the tokens that the step computed and kept, and the one after them.
    tokens: list[int]
    start: int
    # The blocks have room for the new drafts too.
    blocks: Blocks
    sampling: SamplingParams
    # How many drafts to make, which may be none.
    wanted: int
    window: WindowTable | None = None
    long: bool = False
    # These are the step's chunk's, and give the drafter the target's RoPE positions.
    spans: Sequence[TileSpan] = ()
    rope_shift: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class AdapterLoad(NamedTuple):
    """A copy of a LoRA adapter, named by the digest of its content, into a slot on the device."""

    adapter: str
    slot: int


class BlockCopy(NamedTuple):
    """A copy of one KV block: to a slot in host memory, back from one, to a lower block, or to a second."""

    kind: Literal["offload", "restore", "shift", "clone"]
    source: int
    target: int
