"""What front and worker say to each other, as msgpack over ZMQ."""

from typing import Literal

import msgspec

from hotseat_engine.contract import Footprint, Problem
from hotseat_engine.ipc.worker_setup import WorkerSetup

Finish = Literal["stop", "length", "error"]
# A worker fails with this reason when its weights or its results are not what they were before a sleep.
WRONG_NUMBERS = "WrongNumbers"
# A crash has this reason when the program is at fault and the GPU is not, as with an illegal address.
PROGRAM_FAULT = "ProgramFault"
# Any other error has this reason.
WORKER_FAILED = "WorkerFailed"
# The reasons for serving on the reference kernels, and for serving without CUDA graphs.
KERNELS_FAILED, GRAPHS_FAILED = "KernelsFailed", "GraphsFailed"
# The size of a token's id in `Texts`.
TOKEN_BYTES = 4


class WriteImage(msgspec.Struct, frozen=True, tag=True):
    """Comes in place of `Load`, to a process that only writes a rank's weight image. It needs no grant."""

    setup: WorkerSetup
    heartbeat_fd: int


class ImageProgress(msgspec.Struct, frozen=True, tag=True):
    """How many bytes of a rank's weight image are still to be written. Zero means that it is whole."""

    rank: int
    unwritten: int


class Load(msgspec.Struct, frozen=True, tag=True):
    """The first message that each rank gets. Only rank 0 gets any others."""

    setup: WorkerSetup
    # These are inherited files: one for this rank's heartbeat, and one in which the ranks meet.
    heartbeat_fd: int
    rendezvous_fd: int
    # The address at which rank 0 broadcasts its calls to the other ranks.
    broadcast_address: str


class SamplingParams(msgspec.Struct, frozen=True):
    """How to sample. The token at a position depends only on the logits, the seed and that position."""

    # 0 is greedy.
    temperature: float = 0.0
    top_p: float = 1.0
    # 0 keeps every token.
    top_k: int = 0
    # The seed is in [0, 2**63).
    seed: int = 0
    # Tokens are dropped if their probability is below this fraction of the best token's.
    min_p: float = 0.0


class LogitsParams(msgspec.Struct, frozen=True):
    """What a request needs a logits processor for: bias, penalties, a grammar or logprobs."""

    prompt_length: int
    bias: dict[int, float] = {}
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    # The grammar is in llguidance's own format, and the front has checked that it compiles.
    grammar: str | None = None
    # How many alternatives go with each token's logprob. With None, no logprobs are computed.
    logprobs: int | None = None
    score_prompt: bool = False


class StoredAdapter(msgspec.Struct, frozen=True, weakref=True):
    """A LoRA adapter as the front keeps it: for each rank in turn, the `size` bytes to copy into a slot."""

    # A hash of what the adapter computes, which is the same on every replica that has it.
    digest: str
    # An inherited file, and a place in it that no other adapter ever has.
    fd: int
    offset: int
    size: int
    # A tensor by which it changes the vision tower, if it does. No slot holds those, so it takes no images.
    tower_tensor: str = ""

    @property
    def key(self) -> str:
        """Names the adapter's slot and its KV.

        A worker may still copy an adapter that the front has just freed, for a request that it has aborted.
        So the same content gets another key when it is stored again.
        """
        return f"{self.digest} {self.fd} {self.offset}"


class Pixels(msgspec.Struct, frozen=True):
    """A resized picture, as uint8 [height, width, 3], and how to normalize it on the scale from 0 to 1."""

    data: bytes
    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Tile(msgspec.Struct, frozen=True):
    """One input of the vision tower: an image, or one of the parts into which its processor has cut it."""

    # A hash of all that is in `pixels`.
    digest: bytes
    # Its features take the places of a run of placeholders from position `start` on, one row after another.
    start: int
    rows: int
    columns: int
    pixels: Pixels

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


class Standing(msgspec.Struct, frozen=True, array_like=True):
    """Whose request it is, and how urgent."""

    # The name of the client's key. Keys share a model fairly, and clients without one count as one key.
    key: str = ""
    # Among one key's requests, the lower goes first.
    priority: int = 0
    # For a batch's line, when it is due, by the machine's monotonic clock. Until then it is *deferred*.
    due: float | None = None

    @property
    def share(self) -> tuple[str, bool]:
        """Names the share of the front's queues that it counts in. A key's lines have one of their own."""
        return self.key, self.due is not None


class Generate(msgspec.Struct, frozen=True, tag=True):
    """Asks the worker to continue `tokens`: the prompt, and after a restart also the output so far."""

    request_id: int
    tokens: list[int]
    # The sequence ends at this length, prompt included.
    limit: int
    stop_tokens: frozenset[int]
    sampling: SamplingParams
    # A request that is suspected of killing workers runs in steps of its own until it is this long.
    isolate_until: int = 0
    logits_params: LogitsParams | None = None
    adapter: StoredAdapter | None = None
    # Only requests with the same salt share cached prefixes.
    cache_salt: str = ""
    # The tiles of the prompt's images, in order.
    tiles: tuple[Tile, ...] = ()
    standing: Standing = Standing()

    @property
    def scores_prompt(self) -> bool:
        """Whether to score the prompt. Those scores go with the first token, and are not made again."""
        return bool(
            self.logits_params
            and self.logits_params.score_prompt
            and self.logits_params.prompt_length == len(self.tokens)
        )


class Texts(msgspec.Struct, frozen=True):
    """Tokenized texts, end to end in arrays, so that a large job costs no Python for each text."""

    # Each token's id, as int32.
    tokens: bytes
    # Each text's count of tokens, which is at least 1, as int32.
    lengths: bytes
    # Each token's type, as uint8, which tells the two texts of a pair apart. It is empty if all are 0.
    types: bytes = b""
    # This many tokens at the start of each text are a prompt, and stay out of the pool.
    unpooled: int = 0
    # The first text's index among the client's inputs, by which an error names a text.
    index: int = 0


class Pool(msgspec.Struct, frozen=True, tag=True):
    """Asks a pooling model's worker for a row of numbers for each text, in order."""

    request_id: int
    texts: Texts
    # The texts before this one had their rows from an earlier worker.
    first: int = 0
    # A request that is suspected of killing workers runs one text at a time, up to this one.
    isolate_until: int = 0
    standing: Standing = Standing()


class Abort(msgspec.Struct, frozen=True, tag=True):
    request_id: int


class Resize(msgspec.Struct, frozen=True, tag=True):
    """Asks the worker to fit itself to this many bytes. A pause and a wake are both a resize."""

    grant: int


class LimitSteps(msgspec.Struct, frozen=True, tag=True):
    """Asks the worker to keep each step within this time. With None, steps are as large as they may be."""

    seconds: float | None


class Pace(msgspec.Struct, frozen=True, tag=True):
    """How fast the worker computes, as `Report` passes it on. It is sent only when it has changed much."""

    prefill_rate: float = 0.0
    step_seconds: float = 0.0


class SetSleepLevel(msgspec.Struct, frozen=True, tag=True):
    """Asks the worker to keep its weight image in host memory (level 1) or on disk (level 2)."""

    level: int


class SleepLevelSet(msgspec.Struct, frozen=True, tag=True):
    # Why the image could not be moved, or None if it was.
    problem: Problem | None


class Loaded(msgspec.Struct, frozen=True, tag=True):
    """The worker has loaded. It holds the `serving` grant, and runs no request until it is resized."""

    footprint: Footprint
    problem: Problem | None
    checksum: int


class Resized(msgspec.Struct, frozen=True, tag=True):
    """The grant that the worker fills now. If that is less than it was asked for, `problem` says why."""

    grant: int
    problem: Problem | None
    # The bytes a second at which weights reach the slowest rank's device.
    copy_rate: float


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    logprob: float
    # The likeliest tokens at this position, each with its logprob.
    best: list[tuple[int, float]]


class Token(msgspec.Struct, array_like=True):
    request_id: int
    # This is None when the logits were not numbers or the grammar failed. Then `finish` is `error`.
    token: int | None
    finish: Finish | None
    # How many of the prompt's tokens came from the prefix cache.
    cached: int
    # When the request's first step began, by the machine's monotonic clock.
    began: float = 0.0
    score: Logprobs | None = None
    prompt_scores: list[Logprobs] = []
    # The grammar matcher's error, if it failed.
    error: str | None = None


class Pooled(msgspec.Struct, frozen=True, array_like=True):
    """The results of a request's next texts."""

    request_id: int
    count: int
    # A row of float32 for each text: its embedding, or its scores.
    rows: bytes
    # When the request's first step began, by the machine's monotonic clock.
    began: float


class Stats(msgspec.Struct, frozen=True, array_like=True):
    """The scheduler's gauges, and its counts since the last message."""

    running: int = 0
    kv_usage: float = 0.0
    preemptions: int = 0
    # How many tokens went through the model.
    computed: int = 0
    # True if a prompt got further than ever before, and host memory has room to keep that through a pause.
    # For a pooling model, true if a long text got through more of the layers.
    kept_chunk: bool = False


class DraftCounts(msgspec.Struct, frozen=True, array_like=True):
    """How many drafts one sequence had in a step, and how many of them, from the first on, were right."""

    drafted: int
    accepted: int


class Stepped(msgspec.Struct, frozen=True, tag=True):
    """Reports a step. A worker that goes idle also sends one, without tokens, to update the gauges."""

    tokens: list[Token]
    stats: Stats
    # The bytes copied since the last such message: `weights`, and KV by the kind of its move.
    copied: dict[str, int]
    verdicts: list[DraftCounts]
    # A pooling model's steps give these in place of tokens.
    pooled: list[Pooled] = []


class Failing(msgspec.Struct, frozen=True, tag=True):
    """The worker has met an error that it cannot survive, and waits for the front to end it."""

    problem: Problem


ToWorker = WriteImage | Load | Generate | Pool | Abort | Resize | LimitSteps | SetSleepLevel
ToFront = ImageProgress | Loaded | Resized | Pace | SleepLevelSet | Stepped | Failing
