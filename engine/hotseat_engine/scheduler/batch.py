"""What the scheduler hands to the runner for one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hotseat_engine.ipc.messages import SamplingParams, Score


# Never changed. Frozen, it would take four times as long to make, and a step makes one for each sequence.
@dataclass(slots=True)
class ScheduledChunk:
    """One sequence's share of a step: `tokens` sit at positions `start` onwards."""

    tokens: list[int]
    start: int
    # The sequence's KV blocks, in order, covering at least `start + len(tokens)` positions.
    blocks: Sequence[int]
    # None while more of the prompt is to come, and no token is picked.
    sampling: SamplingParams | None
    # Where the prompt is scored: for its first tokens, the one that follows each.
    targets: Sequence[int] = ()
    # The last of `tokens` that are guesses. The next piece may start at any of them, or after all.
    drafts: int = 0
    # The blocks of the sequence's recurrent state, if the model has one.
    state: Sequence[int] = ()


class StepOutput(NamedTuple):
    """All that a step has produced."""

    # One for each chunk that samples. None means that its logits were not numbers, or its grammar failed.
    tokens: list[int | None]
    # By request, for those that ask for logprobs: the score of the new token, and those of a chunk's targets.
    scores: dict[int, Score]
    prompt_scores: dict[int, list[Score]]


@dataclass(frozen=True, slots=True)
class DraftInput:
    """What a step has settled of one sequence, for a drafter to go on from."""

    # The sequence's place among the step's pieces.
    chunk_index: int
    # From position `start` on: those that the step computed and kept, and then the one that follows them.
    tokens: list[int]
    start: int
    # They cover the drafts too.
    blocks: Sequence[int]
    sampling: SamplingParams
    # How many drafts to make, which may be none.
    wanted: int

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class BlockCopy(NamedTuple):
    """A copy of one KV block: to a slot in host memory, back from one, or to a lower block."""

    kind: Literal["offload", "restore", "shift"]
    source: int
    target: int
