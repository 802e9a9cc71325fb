"""What an engine and the operator's side say to each other: footprints, grants, reports and stream marks.

This is the only engine module that the operator imports, but that `hotseat validate` borrows the engine's
parser of flags. The arbiter dials `CONTROL_PATH` on the engine's control port and both sides send JSON over
that WebSocket. Fields may be added, with defaults; anything else needs a new `PROTOCOL`.
"""

import bisect
import enum
import hashlib
import itertools
import math
from collections.abc import Collection
from operator import attrgetter
from typing import Literal, Protocol

import msgspec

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
# A turn has KV for at least this much more of a request's output, counted from its prompt's end.
REACH_TOKENS = 1024
# A request's wish for KV covers this many tokens beyond those that it has.
_LOOKAHEAD_TOKENS = 256
# A prompt also wishes for this many tokens beyond its sliding windows, so that its chunks can be long.
_CHUNK_TOKENS = 4096
# The default pool for KV in host memory holds this many tokens, and this many requests' recurrent state.
_POOL_TOKENS, _POOL_STATES = 65536, 32
# It takes at most this share of the weights' size, or this many bytes if that is more.
_POOL_SHARE, _POOL_BYTES = 0.25, 2 * 2**30
# A model that keeps this many tokens of its length may give up the rest for its vision tower.
_AMPLE_TOKENS = 8192
# The most adapters that one model may have.
MOST_ADAPTERS = 256
# Where neither KV nor activations are counted, a turn books this much, so that it still differs from dozing.
_PAGE = 4096

DeviceKind = Literal["cpu", "cuda"]
# What a model is for. A model that embeds or reranks is a *pooling* model: it holds no KV.
Task = Literal["generate", "embed", "rerank"]


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="surrogateescape")).hexdigest()


def keeps_image_on_disk(kind: DeviceKind, sleep_level: int) -> bool:
    """Whether the weight image is kept on disk. For a GPU at sleep level 1 it is in host memory instead."""
    return kind == "cpu" or sleep_level == 2


def rank_memory(kind: DeviceKind, sleep_level: int, *, weights: int, arena: int) -> int:
    """Estimates a rank's host memory: its processes, and the arena on the CPU or the image for a GPU."""
    if kind == "cpu":
        return 512 * 2**20 + arena
    return 2048 * 2**20 + (weights if sleep_level == 1 else 0)


class State(enum.StrEnum):
    """A replica's state. From `Awake` to `Stopped`, it follows from the grant: see `Footprint.state`."""

    PENDING = "Pending"
    LOADING = "Loading"
    AWAKE = "Awake"
    DOZING = "Dozing"
    ASLEEP = "Asleep"
    STOPPED = "Stopped"
    FAILED = "Failed"


# A replica in one of these states has loaded, and answers a request when it gets its turn.
READY_STATES = frozenset({State.AWAKE, State.DOZING, State.ASLEEP, State.STOPPED})


class Problem(msgspec.Struct, frozen=True):
    """Why something does not work, in the shape of a condition."""

    reason: str
    message: str
    # True if trying again later may help, with nothing changed.
    transient: bool = False


class Windows(msgspec.Struct, frozen=True):
    """The blocks that a request holds for layers that keep only a sliding window."""

    # Those layers fill this many block tables.
    tables: int
    # In each table, a token looks back over this many blocks before its own.
    behind: int
    # The most blocks that a request needs in each: those, and room for a short chunk of its prompt.
    blocks: int
    # True if the model has no other attention, so that a request's KV stops growing there.
    only: bool = False


class Footprint(msgspec.Struct, frozen=True):
    """How a replica fills a grant on one device, in bytes.

    A grant pays for the overhead, then the weights, then activations and KV blocks. Weights and blocks
    form the arena, which grows and shrinks in whole chunks. Block 0 is for padding and holds no request.
    From the least to the most, the grants that matter are `overhead`, `dozing`, `serving`, `minimum` and
    `maximum`. A pooling model has no KV, and its `block_bytes` is 0. Its last three grants are the same.
    """

    overhead: int
    activations: int
    weights: int
    block_bytes: int
    block_size: int
    chunk: int
    max_model_len: int
    max_num_seqs: int
    # The part of the overhead that torch's allocator holds, once it has been measured.
    resident: int = 0
    # The host memory for offloaded KV (`--kv-offloading-size`). It is not part of a grant.
    host_kv: int = 0
    # The most blocks that a running request holds besides one for each `block_size` tokens: its recurrent
    # state, and `window_blocks`. So a release that knows no `windows` books too much, and never too little.
    state_blocks: int = 0
    # The KV in the least grant that serves. Earlier releases leave it out, and need KV for a longest request.
    serving_tokens: int | None = None
    windows: Windows | None = None

    @property
    def has_kv(self) -> bool:
        return self.block_bytes > 0

    @property
    def window_blocks(self) -> int:
        """The part of `state_blocks` that stands for sliding windows."""
        return self.windows.tables * self.windows.blocks if self.windows and not self.windows.only else 0

    @property
    def dozing(self) -> int:
        """The grant that keeps all weights on the device."""
        return self.overhead + self._whole_chunks(self.weights)

    @property
    def serving(self) -> int:
        """The least grant that serves. A long request needs more, and asks for it in `Demand.longest`."""
        if self.serving_tokens is None:
            return self.minimum
        # On the CPU, the weights' last chunk may have room for that KV. Dozing must still end a turn.
        return min(max(self.for_request(self.serving_tokens), self.dozing + self.chunk), self.minimum)

    @property
    def minimum(self) -> int:
        """The least grant in which any request can be served: KV for one longest request."""
        return self.for_request(self.max_model_len)

    @property
    def maximum(self) -> int:
        """The largest grant that is of use: KV for a full batch of longest requests."""
        blocks = self.max_num_seqs * (self.blocks_for(self.max_model_len) + self.state_blocks)
        return self.awake((blocks - self.state_blocks) * self.block_size)

    @property
    def host_tokens(self) -> int:
        """The tokens whose KV fits in host memory."""
        return self.host_blocks * self.block_size

    @property
    def host_blocks(self) -> int:
        return self.host_kv // self.block_bytes if self.has_kv else 0

    def with_host_kv(self, size: int) -> "Footprint":
        """This footprint with a pool of as many whole blocks as fit in `size` bytes."""
        return msgspec.structs.replace(self, host_kv=size - size % self.block_bytes if self.has_kv else 0)

    def floor(self, longest: int) -> int:
        """The least grant that serves a request of this many tokens."""
        return min(max(self.for_request(longest), self.serving), self.minimum)

    def awake(self, tokens: int) -> int:
        """The grant that holds this many tokens' worth of blocks, and one request's `state_blocks`."""
        return self._with_blocks(self.state_blocks + self.blocks_for(tokens))

    def for_request(self, length: int) -> int:
        """The grant that holds one request of this length."""
        return self._with_blocks(self.request_blocks(length))

    def request_blocks(self, length: int) -> int:
        return self.request_tokens(length + -length % self.block_size) // self.block_size

    def request_tokens(self, length: int) -> int:
        """What one request of this length holds, in tokens' worth of blocks, with no rounding."""
        if (windows := self.windows) is None:
            return self.state_blocks * self.block_size + length
        state = (self.state_blocks - self.window_blocks) * self.block_size
        windowed = windows.tables * min(length, windows.blocks * self.block_size)
        return state + windowed + (0 if windows.only else length)

    def longest_in(self, blocks: int) -> int:
        """The length of the longest request that so many blocks hold, up to `max_model_len`."""
        if not self.has_kv:
            return self.max_model_len
        lengths = range(self.block_size, self.max_model_len + self.block_size, self.block_size)
        fitting = bisect.bisect(lengths, blocks, key=self.request_blocks)
        return min(fitting * self.block_size, self.max_model_len)

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def state(self, grant: int) -> State:
        if grant >= self.serving:
            return State.AWAKE
        if grant >= self.dozing:
            return State.DOZING
        return State.ASLEEP if grant >= self.overhead else State.STOPPED

    def arena(self, grant: int) -> int:
        """The arena bytes that a grant maps."""
        if grant >= self.serving:
            room = min(grant, self.maximum) - self.overhead - self._for_steps
        else:
            room = max(min(grant, self.dozing) - self.overhead, 0)
        return room - room % self.chunk

    def blocks(self, grant: int) -> int:
        """The KV blocks that a grant maps, block 0 included. A grant that does not serve maps none."""
        if grant < self.serving or not self.has_kv:
            return 0
        return (self.arena(grant) - self.weights) // self.block_bytes

    def used(self, grant: int) -> int:
        """The part of a grant that the replica really fills."""
        if grant < self.overhead:
            return 0
        return self.overhead + self.arena(grant) + (self._for_steps if grant >= self.serving else 0)

    def shortened(self, room: int) -> "Footprint":
        """This footprint with `max_model_len` lowered, if need be, to serve in `room`. It may reach 0."""
        if not self.has_kv:
            # Its activations were sized for its length, and nothing here says how they would shrink.
            return self if room >= self.minimum else msgspec.structs.replace(self, max_model_len=0)
        arena = room - self.overhead - self.activations
        blocks = (arena - arena % self.chunk - self.weights) // self.block_bytes - 1
        return msgspec.structs.replace(self, max_model_len=self.longest_in(blocks))

    @property
    def _for_steps(self) -> int:
        """What a grant that serves pays for besides the overhead and the arena."""
        return self.activations if self.has_kv else max(self.activations, _PAGE)

    def _with_blocks(self, blocks: int) -> int:
        arena = self.weights + (1 + blocks) * self.block_bytes
        return self.overhead + self._for_steps + self._whole_chunks(arena)

    def _whole_chunks(self, size: int) -> int:
        return -(-size // self.chunk) * self.chunk


def default_host_kv(footprint: Footprint, ranks: int) -> int:
    """Each rank's pool: enough for an ordinary batch, and modest beside the weights.

    It never holds more than a full batch of longest requests, which is all that a pause can have to keep.
    """
    batch = footprint.max_num_seqs
    kv = min(footprint.blocks_for(_POOL_TOKENS), batch * footprint.blocks_for(footprint.max_model_len))
    blocks = kv + min(batch, _POOL_STATES) * footprint.state_blocks
    return min(
        blocks * footprint.block_bytes, max(int(footprint.weights * _POOL_SHARE), _POOL_BYTES // ranks)
    )


class ModelSize(msgspec.Struct, frozen=True):
    """What `hotseat-engine size` learns from a model's config and safetensors headers."""

    architecture: str
    dtype: str
    revision: str | None
    cpu: Footprint
    cuda: Footprint
    # The size of the weight files on the hub, a drafter's included. Earlier releases leave it out.
    download_bytes: int | None = None
    # True if the weights are stored in another dtype than they are served in.
    converted: bool = False
    # True if `host_kv` is the default, which placement may lower. A size that the user gave stands.
    host_kv_yields: bool = False
    # What the slots for adapters add to each rank's `weights` when the first adapter comes. It is 0 if the
    # footprints hold them already (`--enable-lora`).
    adapter_slots: int = 0
    # The most host memory that a replica's adapters take, over all ranks. Those beyond it wait on disk.
    adapter_memory: int = 0
    # For people to read: each rank's KV and recurrent state for one request of `max_model_len` tokens.
    kv_per_request: int | None = None
    # Earlier releases leave it out, and only generate.
    task: Task = "generate"
    # The host memory in which its front prepares and keeps images. It is 0 if the model takes none. Earlier
    # releases leave it out, and count no vision tower.
    image_memory: int | None = None
    # Its size without the vision tower, if that may be left out where there is no room for it.
    text_only: "ModelSize | None" = None

    def on(self, kind: DeviceKind) -> Footprint:
        return self.cpu if kind == "cpu" else self.cuda


def tower_costs_length(with_tower: Footprint, text_only: Footprint, served: int = 0) -> bool:
    """Whether a vision tower takes too much of a model's length. Both footprints are fitted to one device.

    `served` is the length that the model has had without its tower, on which its clients may count.
    """
    return with_tower.max_model_len < min(text_only.max_model_len, max(served, _AMPLE_TOKENS))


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


# Everything that an arbiter sends to an engine.
Order = Attach | Grant | Patience | Evict | Adapters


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
    # The seconds for which its longest-waiting request has been without the GPU.
    waited: float = 0.0
    # The KV without which its longest request cannot go on, in tokens. See `reach`.
    longest: int = 0
    # The tokens that a turn would begin by computing: the prompts of requests that have no token yet, and
    # the KV of the others, as far as host memory cannot keep it through a pause. For a pooling model,
    # `prefill` is all its queued tokens, and it asks for no KV.
    prefill: int = 0
    recompute: int = 0

    @property
    def any(self) -> bool:
        return self.requests > 0 or self.load


class OpenRequest(Protocol):
    """What `demand_of` reads of a request. All are counts of tokens."""

    @property
    def prompt(self) -> int:
        """Its prompt. For a pooling model, the texts that have no result yet."""

    @property
    def reach(self) -> int:
        """The present value of the function `reach`. It is read of every request, however long the queue."""

    @property
    def length(self) -> int:
        """Its prompt, and its output so far."""

    @property
    def limit(self) -> int:
        """The length at which it ends, unless it stops before."""


def reach(prompt: int, made: int, limit: int) -> int:
    """The KV that a turn must hold for a request, in tokens. It rises each `REACH_TOKENS` of output."""
    return min(prompt + (made // REACH_TOKENS + 1) * REACH_TOKENS, limit)


def demand_of(
    footprint: Footprint, requests: Collection[OpenRequest], *, load: bool, waited: float
) -> Demand:
    """Sums up a replica's open requests, which come oldest first."""
    if not footprint.has_kv:
        queued = sum(map(attrgetter("prompt"), requests))
        return Demand(len(requests), load=load, waited=waited, prefill=_rounded_up(queued, bits=3))
    # Each request also holds a partly filled block.
    held, extra = footprint.request_tokens, footprint.block_size
    tokens = prefill = recompute = prompt = 0
    host = footprint.host_tokens
    for request in itertools.islice(requests, footprint.max_num_seqs):
        length = request.length
        tokens += held(min(length + _LOOKAHEAD_TOKENS, request.limit) + extra)
        if length == request.prompt:
            prefill, prompt = prefill + length, max(prompt, length)
        else:
            size = held(length + extra)
            if size > host:
                # A part of a window or of a state is of no use, so all of such a request is computed again.
                recompute += length + extra if footprint.windows or footprint.state_blocks else size - host
            host = max(host - size, 0)
    if windows := footprint.windows:
        tokens += windows.tables * min(max(prompt - windows.blocks * footprint.block_size, 0), _CHUNK_TOKENS)
    return Demand(
        requests=len(requests),
        tokens=_rounded_up(tokens, bits=0),
        load=load,
        waited=waited,
        longest=max(map(attrgetter("reach"), requests), default=0),
        prefill=prefill,
        recompute=_rounded_up(recompute, bits=3),
    )


def _rounded_up(tokens: int, bits: int) -> int:
    """Keeps this many leading bits of a count that changes with every step, so that it is seldom reported."""
    unit = 1 << max((tokens - 1).bit_length() - bits, 0)
    return -(-tokens // unit) * unit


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


# If a request has this header, each run of events in its stream is followed by an SSE comment: `MARK` and a
# `Mark`. The gateway passes on only what is marked, and so always knows which tokens its client has had. If
# it sends the same body with those in `RESUME_FIELD`, any replica of the model goes on from there.
MARKS_HEADER = "Hotseat-Marks"
MARK = b":mark "
RESUME_FIELD = "hotseat_resume"
# A response with this header is JSON in lines, and the header's value names the model's weights. The gateway
# passes on whole lines. If it sends the same body with that header and the count of those lines, any replica
# with those weights sends the rest. The last line has no line break: it closes the JSON, or is an error.
WEIGHTS_HEADER, LINES_HEADER = "Hotseat-Weights", "Hotseat-Lines"
LAST_LINE = b"]}"
# The codes of errors that are about one replica, so that another replica may still answer.
DRAINING, ADAPTER_FAILED = "draining", "adapter_failed"
TRY_ELSEWHERE = frozenset({DRAINING, ADAPTER_FAILED, "model_failed", "queue_full", "model_changed"})


class Origin(msgspec.Struct, frozen=True):
    """What a stream's first replica chose for it. With the tokens, the seed is all of the sampler's state."""

    id: str
    created: int
    seed: int
    # A hash of the weights and the prompt's tokens. A replica whose own differs refuses to resume.
    fingerprint: str


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tells the gateway which tokens the events before it stand for."""

    choice: int = 0
    # The tokens made for that choice since its previous mark, and whether they finished it.
    tokens: list[int] = []
    finished: bool = False
    origin: Origin | None = None
    # True if this mark ends the stream.
    last: bool = False
    # True if the marked event is an error with a code in `TRY_ELSEWHERE`.
    declined: bool = False


class Progress(msgspec.Struct):
    """The tokens of one choice that the client has had."""

    tokens: list[int] = []
    finished: bool = False


class Resume(msgspec.Struct, frozen=True):
    """The value of `RESUME_FIELD`: all that a replica needs to go on with another's stream."""

    origin: Origin
    choices: dict[int, Progress]
