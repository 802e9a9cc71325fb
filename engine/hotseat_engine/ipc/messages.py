"""What front and worker say to each other, as msgpack over ZMQ."""

from typing import Literal

import msgspec

from hotseat_engine.contract import Footprint, Problem
from hotseat_engine.ipc.worker_setup import WorkerSetup

Finish = Literal["stop", "length", "error"]
# The reason of a worker's failure when its weights or its results are not what they were before a sleep.
WRONG_NUMBERS = "WrongNumbers"
# The reason of a crash that is the fault of the program, such as an illegal address, and not of the GPU.
PROGRAM_FAULT = "ProgramFault"
# That of any error which says no more.
WORKER_FAILED = "WorkerFailed"
# The reasons for serving on the reference kernels, and for serving without CUDA graphs.
KERNELS_FAILED, GRAPHS_FAILED = "KernelsFailed", "GraphsFailed"


class Load(msgspec.Struct, frozen=True, tag=True):
    setup: WorkerSetup
    # Inherited files: for this rank's pulse, and for the ranks to meet in.
    heartbeat_fd: int
    rendezvous_fd: int
    # Where rank 0 passes its calls on to the others.
    relay: str


class SamplingParams(msgspec.Struct, frozen=True):
    """How to pick tokens. The pick at a position depends on the logits, the seed and that position alone."""

    # 0 is greedy.
    temperature: float = 0.0
    top_p: float = 1.0
    # 0 keeps every token.
    top_k: int = 0
    # In [0, 2**63).
    seed: int = 0
    # Cuts the tokens that are less likely than this share of the best.
    min_p: float = 0.0


class LogitsParams(msgspec.Struct, frozen=True):
    """What a request wants beyond a plain draw from the logits."""

    prompt_length: int
    bias: dict[int, float] = {}
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    # In llguidance's own format, and known to compile.
    grammar: str | None = None
    # How many alternatives go with each token's score. None: there are no scores.
    logprobs: int | None = None
    score_prompt: bool = False


class Generate(msgspec.Struct, frozen=True, tag=True):
    """Continue `tokens`: a prompt, and after a restart also what was made of it so far."""

    request: int
    tokens: list[int]
    # The sequence ends at this length, prompt included.
    limit: int
    stop_tokens: frozenset[int]
    sampling: SamplingParams
    # Until it is this long, it shares no step: it is suspected of killing workers.
    isolate_until: int = 0
    logits_params: LogitsParams | None = None

    @property
    def scores_prompt(self) -> bool:
        """Those scores go with the first token, so they are not wanted again after it."""
        return bool(
            self.logits_params
            and self.logits_params.score_prompt
            and self.logits_params.prompt_length == len(self.tokens)
        )


class Abort(msgspec.Struct, frozen=True, tag=True):
    request: int


class Resize(msgspec.Struct, frozen=True, tag=True):
    grant: int


class SetSleepLevel(msgspec.Struct, frozen=True, tag=True):
    """Keep the weight image where this sleep level has it."""

    level: int


class SleepLevelSet(msgspec.Struct, frozen=True, tag=True):
    # Why the image is still where it was.
    problem: Problem | None


class Loaded(msgspec.Struct, frozen=True, tag=True):
    """The worker holds the least that serves, by its measured footprint, and runs nothing until resized."""

    footprint: Footprint
    problem: Problem | None
    checksum: int


class Resized(msgspec.Struct, frozen=True, tag=True):
    """The grant that the worker fills now: an earlier one if it could not grow, and then why."""

    grant: int
    problem: Problem | None
    copy_rate: float


class Score(msgspec.Struct, frozen=True, array_like=True):
    logprob: float
    # The likeliest tokens, each with its own.
    best: list[tuple[int, float]]


class Token(msgspec.Struct, array_like=True):
    request: int
    # None when the logits were not numbers or its grammar failed, which finishes the request with `error`.
    token: int | None
    finish: Finish | None
    # How much of the prompt came from the prefix cache.
    cached: int
    # When the request's first step began, by the machine's monotonic clock.
    began: float = 0.0
    score: Score | None = None
    prompt_scores: list[Score] = []
    # Its grammar's.
    error: str | None = None


class Stats(msgspec.Struct, frozen=True, array_like=True):
    """The scheduler's gauges, and its counts since the last message."""

    running: int = 0
    kv_usage: float = 0.0
    preemptions: int = 0
    # Tokens that went through the model.
    computed: int = 0


class Verdict(msgspec.Struct, frozen=True, array_like=True):
    """How many drafts one sequence had in a step, and how many of them, from the first on, were right."""

    drafted: int
    accepted: int


class Stepped(msgspec.Struct, frozen=True, tag=True):
    tokens: list[Token]
    stats: Stats
    # The bytes copied since the last such message: `weights`, and KV by the kind of its move.
    copied: dict[str, int]
    verdicts: list[Verdict]


class Failing(msgspec.Struct, frozen=True, tag=True):
    """A worker's last words."""

    problem: Problem


ToWorker = Load | Generate | Abort | Resize | SetSleepLevel
ToFront = Loaded | Resized | SleepLevelSet | Stepped | Failing
