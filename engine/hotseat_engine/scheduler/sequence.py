"""A request as the scheduler holds it: its tokens, how far they are computed, and where that lies."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from hotseat_engine.ipc.messages import Finish, Generate, Score, Token
from hotseat_engine.scheduler.batch import ScheduledChunk, StepOutput
from hotseat_engine.scheduler.ngram import NgramLookup


def block_table(blocks: Iterable[int] = ()) -> "array[int]":
    """Every step copies all of its sequences' blocks, and an array's are copied at the speed of memory."""
    return array("q", blocks)


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    request: Generate
    tokens: list[int]
    # How many of the tokens have their KV in `blocks`; while it is parked, how many had.
    computed: int = 0
    blocks: "array[int]" = field(default_factory=block_table)
    # The blocks of its recurrent state, if the model has one.
    state: "array[int]" = field(default_factory=block_table)
    # The prefix-cache keys of its first full blocks.
    keys: list[bytes] = field(default_factory=list)
    # What the prefix cache gave it when it first ran.
    cached_tokens: int | None = None
    # The most that it has ever computed, and when its first step began.
    most_computed: int = 0
    began: float = 0.0
    finished: bool = False
    # Guesses at the tokens that come next, for its next step to check.
    drafts: list[int] = field(default_factory=list)
    lookup: NgramLookup | None = None
    # The scores of the prompt, from its second token on. They gather here until the first token takes them.
    prompt_scores: list[Score] = field(default_factory=list)

    def chunk(self, budget: int) -> ScheduledChunk:
        tokens = self.tokens[self.computed : self.computed + budget]
        stop = self.computed + len(tokens)
        # The scores leave with its first token.
        unscored = len(self.tokens) == len(self.request.tokens) and self.request.scores_prompt
        targets = self.tokens[self.computed + 1 : stop + 1] if unscored else ()
        sampling = self.request.sampling if stop == len(self.tokens) else None
        return ScheduledChunk(tokens, self.computed, self.blocks, sampling, targets, state=self.state)

    def chunk_ahead(self) -> ScheduledChunk:
        """Decodes the token that a step in flight is picking, which is fed to it in the place of this 0."""
        return ScheduledChunk([0], len(self.tokens), self.blocks, self.request.sampling, state=self.state)

    def append(self, token: int | None) -> Finish | None:
        if token is None:
            return "error"
        self.tokens.append(token)
        self.drafts = []
        if token in self.request.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.request.limit else None

    def confirms(self, chunk: ScheduledChunk) -> bool:
        """Its newest token is the draft that `chunk` had in that place, so that step has computed it."""
        drafted = chunk.tokens[self.computed - chunk.start :][:1]
        return not self.finished and drafted == self.tokens[-1:]


Batch = list[tuple[Sequence, ScheduledChunk]]


def attach_scores(batch: Batch, output: StepOutput, tokens: list[Token]) -> None:
    """Puts a step's logprobs in the `tokens` that it has produced."""
    if not output.scores and not output.prompt_scores:
        return
    token_of = {token.request: token for token in tokens}
    for sequence, chunk in batch:
        if scores := output.prompt_scores.get(sequence.id):
            # They are stored by position, since a chunk may be computed more than once.
            sequence.prompt_scores[chunk.start : chunk.start + len(scores)] = scores
        if token := token_of.get(sequence.id):
            token.score = output.scores.get(sequence.id)
            token.prompt_scores, sequence.prompt_scores = sequence.prompt_scores, []
