"""A request as the scheduler holds it: its tokens, how many are computed, and where their KV is."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from hotseat_engine.ipc.messages import Finish, Generate, Logprobs, Token
from hotseat_engine.scheduler.batch import ScheduledChunk, StepOutput, TileSpan, WindowTable
from hotseat_engine.scheduler.ngram import NgramLookup


def block_table(blocks: Iterable[int] = ()) -> "array[int]":
    """Makes a block table. It is an array, because every step copies all of its sequences' tables."""
    return array("q", blocks)


def spans_of(request: Generate) -> list[TileSpan]:
    """Places a request's tiles. Only requests with the same salt share their features."""
    spans: list[TileSpan] = []
    for tile in request.tiles:
        key, shift = tile.digest + ascii(request.cache_salt).encode(), spans[-1].rope_shift if spans else 0
        spans.append(TileSpan(key, tile.start, tile.rows, tile.columns, tile.start + shift))
    return spans


@dataclass(eq=False, slots=True)
class Sequence:
    """The state of one request. `scheduler.py` advances it, and `kv_cache.py` keeps its blocks and keys."""

    id: int
    request: Generate
    # The prompt, and then the output so far.
    tokens: list[int]
    # The digest of its LoRA adapter's content, if it has one, and that adapter's slot while it runs.
    adapter: str = ""
    slot: int = 0
    # True once it is computed with LongRoPE's long factors.
    long: bool = False
    # How many of the tokens have their KV in `blocks`. A preempted sequence keeps the count that it had.
    computed: int = 0
    blocks: "array[int]" = field(default_factory=block_table)
    # The blocks of its sliding windows, while it runs.
    window: WindowTable | None = None
    # The blocks of its recurrent state, if the model has one.
    state: "array[int]" = field(default_factory=block_table)
    # The prefix-cache keys of its first full blocks.
    keys: list[bytes] = field(default_factory=list)
    # The positions, in order, at which the prefix cache is to keep its windows and its state.
    resume_points: list[int] = field(default_factory=list)
    # How many tokens the prefix cache had for it when it first ran.
    cached_tokens: int | None = None
    # The highest that `computed` has ever been.
    most_computed: int = 0
    # Its length when it last joined the running sequences.
    started_at: int = 0
    # When its first step began, by the monotonic clock.
    began: float = 0.0
    finished: bool = False
    # True if it has ended for lack of a token. Its state may then hold no numbers.
    failed: bool = False
    # Guesses at the tokens that come next, for its next step to check.
    drafts: list[int] = field(default_factory=list)
    lookup: NgramLookup | None = None
    # The scores of the prompt, from its second token on. They gather here until the first token takes them.
    prompt_scores: list[Logprobs] = field(default_factory=list)
    # Where its tiles lie, and those among them whose features it keeps in the encoder cache.
    spans: list[TileSpan] = field(default_factory=list)
    pinned: list[TileSpan] = field(default_factory=list)

    @property
    def uncomputed(self) -> int:
        """How many of its tokens have no KV. That is one while it decodes."""
        return len(self.tokens) - self.computed

    @property
    def may_go_on(self) -> bool:
        """Whether its limit leaves room for a step after the one that samples its next token."""
        return not self.finished and len(self.tokens) + 1 < self.request.limit

    @property
    def held(self) -> int:
        """How many blocks it holds, alone or with others."""
        return len(self.blocks) + len(self.state) + (len(self.window.blocks) if self.window else 0)

    @property
    def most_cached(self) -> int:
        """How many tokens may come from a cache: not the last, and none that has yet to be scored."""
        most = len(self.tokens) - 1
        return min(most, self.most_computed) if self.request.scores_prompt else most

    def spans_in(self, start: int, stop: int) -> list[TileSpan]:
        """Returns the tiles that begin before `stop` and end after `start`."""
        return self.spans[self._ended(start) : bisect_left(self.spans, stop, key=attrgetter("start"))]

    def chunk(self, budget: int) -> ScheduledChunk:
        """Returns the next tokens to compute, at most `budget` of them."""
        tokens = self.tokens[self.computed : self.computed + budget]
        stop = self.computed + len(tokens)
        # The prompt's scores go out with the first token, so they are wanted only until then.
        unscored = len(self.tokens) == len(self.request.tokens) and self.request.scores_prompt
        targets = self.tokens[self.computed + 1 : stop + 1] if unscored else ()
        sampling = self.request.sampling if stop == len(self.tokens) else None
        chunk = ScheduledChunk(
            tokens,
            self.computed,
            self.blocks,
            sampling,
            targets,
            0,
            self.state,
            self.slot,
            self.window,
            self.long,
        )
        return self._with_spans(chunk) if self.spans else chunk

    def move_blocks(self, places: dict[int, int]) -> None:
        """Follows the blocks that a shrink has moved."""
        for table in (self.blocks, self.state, self.window.blocks if self.window else block_table()):
            table[:] = block_table(places.get(block, block) for block in table)

    def append(self, token: int | None) -> Finish | None:
        """Adds a sampled token. Returns why the sequence ends there, if it does."""
        if token is None:
            self.failed = True
            return "error"
        self.tokens.append(token)
        self.drafts = []
        if token in self.request.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.request.limit else None

    def confirms(self, chunk: ScheduledChunk) -> bool:
        """Whether the newest token equals the draft that `chunk` had there, and so is already computed."""
        drafted = chunk.tokens[self.computed - chunk.start :][:1]
        return not self.finished and drafted == self.tokens[-1:]

    def _with_spans(self, chunk: ScheduledChunk) -> ScheduledChunk:
        ended = self._ended(chunk.start)
        chunk.spans = self.spans_in(chunk.start, chunk.start + len(chunk.tokens))
        chunk.rope_shift = self.spans[ended - 1].rope_shift if ended else 0
        return chunk

    def _ended(self, position: int) -> int:
        """Returns how many tiles lie wholly before this position."""
        return bisect_right(self.spans, position, key=attrgetter("stop"))


Batch = list[tuple[Sequence, ScheduledChunk]]


def attach_scores(batch: Batch, output: StepOutput, tokens: list[Token]) -> None:
    """Puts a step's logprobs in the `tokens` that it has produced."""
    if not output.scores and not output.prompt_scores:
        return
    token_of = {token.request_id: token for token in tokens}
    for sequence, chunk in batch:
        if scores := output.prompt_scores.get(sequence.id):
            # They are stored by position, since a chunk may be computed more than once.
            sequence.prompt_scores[chunk.start : chunk.start + len(scores)] = scores
        if token := token_of.get(sequence.id):
            token.score = output.scores.get(sequence.id)
            token.prompt_scores, sequence.prompt_scores = sequence.prompt_scores, []
