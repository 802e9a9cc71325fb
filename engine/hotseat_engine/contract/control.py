"""The control protocol: an arbiter's orders, and an engine's reports.

The arbiter dials `CONTROL_PATH` on the engine's control port, and both sides send JSON over that WebSocket.
Fields may be added, with defaults; anything else needs a new `PROTOCOL`.
"""

import enum
import hashlib

import msgspec

from hotseat_engine.contract.footprint import Footprint, ModelSize, State

PROTOCOL = 1
# An upgrade starts the new operator beside old engines, so it must go on speaking every released version.
OLDEST_PROTOCOL = 1
CONTROL_PATH = "/control"
# The arbiter dials with a bearer token that is for one replica only, since addresses are reused. The engine
# is given only the `token_digest`, in this variable, so that its Pod's spec does not reveal the token.
DIGEST_VARIABLE = "HOTSEAT_CONTROL_DIGEST"
# If this variable is set, an engine leaves its vision tower out, and gives the value as the cause. It is not
# a flag, since an engine of an earlier release would refuse that.
TEXT_ONLY_VARIABLE = "HOTSEAT_TEXT_ONLY"
# The reason of a replica that serves a vision model without its tower, though no flag asks for that.
TEXT_ONLY = "TextOnly"
# Both sides ping this often, and hang up on a peer that misses the answer.
HEARTBEAT_SECONDS = 10.0
# The reason of a crash that is a sign of a sick GPU.
GPU_FAULT = "GPUFault"
# The reason of an engine that does not see the GPU that it was told to use.
GPU_NOT_FOUND = "GPUNotFound"
# All reasons that point at a sick GPU, including those that a worker meets as it starts.
SICK_GPU_SIGNS = frozenset({GPU_FAULT, GPU_NOT_FOUND, "GPUUnavailable"})
# The reason of a crash or a problem where the device had less memory free than the grant promised.
OUT_OF_MEMORY = "OutOfMemory"
# The least compute capability, as in sm_80, with bfloat16 and with tensor cores that Triton uses.
FAST_CAPABILITY = 80
# The most adapters that one model may have.
MOST_ADAPTERS = 256


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="surrogateescape")).hexdigest()


class Problem(msgspec.Struct, frozen=True):
    """Why something does not work, in the shape of a condition."""

    reason: str
    message: str
    # True if trying again later may help, with nothing changed.
    transient: bool = False


class Sizing(msgspec.Struct, frozen=True, omit_defaults=True):
    """The output of `hotseat-engine size`: a size, or why there is none."""

    protocol: int
    size: ModelSize | None = None
    problem: Problem | None = None


class Toolchain(msgspec.Struct, frozen=True):
    """The output of `python -m hotseat_engine.worker.devices.toolchain`, which `hotseat doctor` reads."""

    torch: str
    # The CUDA that torch is built for, if any, and the compute capabilities that it has code for.
    cuda: str | None
    capabilities: list[int]
    triton: str
    # Why Triton could not build its launcher, or None if it could.
    compiler_fault: str | None


class Attach(msgspec.Struct, frozen=True, tag=True):
    """Names the ledger of each of the replica's GPUs. A change of ledgers starts a new incarnation."""

    ledgers: dict[str, str]


class Grant(msgspec.Struct, frozen=True, tag=True):
    """Tells a replica to hold at most `bytes` on this GPU. The fence checks the incarnation and epoch."""

    gpu: str
    incarnation: str
    epoch: int
    bytes: int


class Patience(msgspec.Struct, frozen=True, tag=True):
    """Sets how long the replica's requests may wait, and how long its neighbours can wait for it."""

    # A request that has waited this long for the GPU gets a 503.
    seconds: float
    # A step cannot be paused, so it should take no longer than this. None on a GPU with no other replica.
    step_seconds: float | None = None


class Evict(msgspec.Struct, frozen=True, tag=True):
    """Has a replica refuse every request, so that a gateway takes it elsewhere. `why=None` ends that."""

    why: str | None


class Adapter(msgspec.Struct, frozen=True):
    """A LoRA adapter. Requests ask for it by `name`, and `source` is spelled as a model's is."""

    name: str
    source: str
    # A branch, tag or commit. Once a replica has reported the commit, every replica is given that instead,
    # which is no change for a replica that has that commit already.
    revision: str = "main"


class Adapters(msgspec.Struct, frozen=True, tag=True):
    """Sets all of a replica's adapters, besides those of its flags. Earlier releases ignore it.

    It is sent when the list changes and on each new connection, so an adapter that is as before stays as it
    is. The first adapter makes the replica set up its slots, and report a larger footprint.
    """

    adapters: tuple[Adapter, ...] = ()
    # The largest grant that it can get, beside alwaysAwake neighbours and within gpu.maxMemory. An adapter
    # fails if its slots would not fit in that. It counts only when the slots have to grow.
    room: int | None = None
    # True if placement chose its `--max-model-len`, which may then be lowered to make room for slots.
    may_shorten: bool = False


class Trust(msgspec.Struct, frozen=True, tag=True):
    """Has the `token_digest` of each `gateway_token` that the engine believes. Earlier releases ignore it."""

    digests: tuple[str, ...] = ()


# Everything that an arbiter sends to an engine.
Order = Attach | Grant | Patience | Evict | Adapters | Trust


class Holding(msgspec.Struct, frozen=True):
    """A replica's account of one GPU: the latest grant that it has accepted, and its claim.

    The claim is the most that it may be holding: the largest of its grant, the memory that its worker has
    mapped, and the memory that its worker has been told to map.
    """

    ledger: str
    epoch: int
    grant: int
    claim: int


class Demand(msgspec.Struct, frozen=True):
    """The work that a replica has. Times are ages, so that no two clocks are ever compared."""

    requests: int = 0
    # The KV cache that those requests could use now, in tokens' worth of blocks.
    tokens: int = 0
    # True if the replica wants a turn in order to load: at its start, and after a crash.
    load: bool = False
    # The seconds for which its longest-waiting request has been without the GPU. This, `longest` and
    # `recompute` leave out lines that rank below its other requests.
    waited: float = 0.0
    # The KV without which its longest request cannot go on, in tokens. See `reach` in `demand.py`.
    longest: int = 0
    # The tokens that a turn would begin by computing: the prompts of requests that have no token yet, and
    # the KV of the others, as far as host memory cannot keep it through a pause. For a pooling model,
    # `prefill` is all its queued tokens, and it asks for no KV.
    prefill: int = 0
    recompute: int = 0
    # How many of the requests are lines of batches, and how many of those are due. No line counts in
    # `prefill`, since nobody waits for its first token. An earlier operator takes lines for any requests.
    lines: int = 0
    due: int = 0

    @property
    def any(self) -> bool:
        return self.requests > 0 or self.load

    @property
    def interactive(self) -> int:
        return self.requests - self.lines


class Crash(msgspec.Struct, frozen=True):
    """A worker's death. It holds no text of any request."""

    id: str
    reason: str
    message: str


class AdapterState(enum.StrEnum):
    # A request for it waits.
    LOADING = "Loading"
    # It has been read and checked, so a request for it needs only the replica's turn.
    READY = "Ready"
    # A request for it is refused at once. The replica tries again by itself, after a pause.
    FAILED = "Failed"


class AdapterReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a replica is with one adapter."""

    # The adapter as it was last ordered.
    adapter: Adapter
    state: AdapterState
    # The commit that its revision stands for, once that is known. An adapter in a folder has none.
    commit: str | None = None
    # Why it has failed.
    problem: Problem | None = None


class Report(msgspec.Struct, frozen=True):
    """An engine's whole state, pushed when the arbiter connects and whenever it changes."""

    protocol: int
    incarnation: str
    state: State
    holdings: dict[str, Holding] = {}
    demand: Demand = Demand()
    footprint: Footprint | None = None
    # True if the replica has loaded before, so that `Loading` is a wake and not its first start.
    loaded: bool = False
    # What the replica is doing, for people to read: "downloading, 120Mi of 690Mi".
    progress: str = ""
    # Why the replica is `Failed`. In any other state, why it serves worse than it should.
    problem: Problem | None = None
    # True once the replica has made progress in this turn that a pause would keep: a token, or a part of a
    # prompt whose KV host memory has room for, or a text's result or a layer of it. Also true once it has
    # loaded or woken with no requests.
    serving: bool = False
    # The time from the last wake's grant until `serving`. It includes recomputing paused requests.
    wake_seconds: float = 0.0
    # The bytes a second at which weights are mapped and copied to the device, or 0 until that is measured.
    copy_rate: float = 0.0
    # The tokens a second at which it computes prompts, or 0 until that is measured.
    prefill_rate: float = 0.0
    # How long its recent steps took, which is how long a pause may have to wait for one.
    step_seconds: float = 0.0
    # The latest few crashes, oldest first.
    crashes: tuple[Crash, ...] = ()
    # All its adapters. To keep a swap's reports small, only a connection's first report has them, and those
    # in which they have changed. An engine of a release without adapters never sends them.
    adapters: tuple[AdapterReport, ...] | None = None
