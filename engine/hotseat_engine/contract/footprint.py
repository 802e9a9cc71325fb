"""A model's size, and how a replica of it fills a grant."""

import bisect
import enum
import math
from typing import Literal

import msgspec

# The default pool for KV in host memory holds this many tokens, and this many requests' recurrent state.
_POOL_TOKENS, _POOL_STATES = 65536, 32
# It takes at most this share of the weights' size, or this many bytes if that is more.
_POOL_SHARE, _POOL_BYTES = 0.25, 2 * 2**30
# A model that keeps this many tokens of its length may give up the rest for its vision tower.
_AMPLE_TOKENS = 8192
# Where neither KV nor activations are counted, a turn books this much, so that it still differs from dozing.
_PAGE = 4096

DeviceKind = Literal["cpu", "cuda"]
# What a model is for. A model that embeds or reranks is a *pooling* model: it holds no KV.
Task = Literal["generate", "embed", "rerank"]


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
