"""The operations that a model is built from, and how a step's sequences lie in the KV cache.

One layer's keys, and its values, are each a contiguous `[rows, kv_heads, head_dim]` tensor. Position `p`
of a sequence is in row `block * block_stride + p % block_size`, where `block` is entry `p // block_size`
of its block table. Other rows may be unmapped or hold NaN, so nothing may be computed from them.

Keys and values have the activations' type, or are float8_e4m3fn. In fp8 they may have `kv_scales`, float32
[2, kv_heads], for keys and for values: a number is divided by its scale as it is stored, and saturates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """A step's sequences: first `decodes` of at most `width` tokens each, then the prefills.

    All tensors are int64. A CUDA graph fixes their shapes and the integers here, and replays with any
    contents. So a sequence may be empty, with no tokens and a length of 0, but every token has a sequence.
    """

    # [sequences]: how many positions each sequence has in the cache, this step's included.
    lengths: Tensor
    # [sequences + 1]: where each one's tokens begin among the step's.
    query_starts: Tensor
    # [sequences]: where each one's block table begins in `tables`.
    table_starts: Tensor
    tables: Tensor
    decodes: int
    # No sequence has more tokens in this step.
    longest_query: int
    # One token and the most drafts. It is the same in all of a model's steps, since it chooses a kernel.
    width: int = field(default=1, kw_only=True)

    def paging(
        self, block_size: int, block_stride: int, window: int, last_seen: Tensor | None = None
    ) -> "Paging":
        own = {each.name: getattr(self, each.name) for each in fields(Sequences)}
        return Paging(
            **own, block_size=block_size, block_stride=block_stride, window=window, last_seen=last_seen
        )


@dataclass(frozen=True)
class Paging(Sequences):
    """A step's sequences, with the geometry in which one kind of layer finds them in the cache."""

    block_size: int
    block_stride: int
    # A token sees this many positions, its own included. 0 means all of them.
    window: int = 0
    # [tokens]: the last position that each token sees, in place of its own. For a token of an image that is
    # attended in both directions, it is the image's last position, which must be among the step's. It never
    # falls along a sequence, and only prefills look ahead. The window still counts back from the token.
    last_seen: Tensor | None = None


@dataclass(frozen=True)
class Packing:
    """Whole sequences that lie end to end, without padding and without a cache. None of them is empty."""

    # int64 [sequences + 1]: where each one's tokens begin, and then the number of tokens.
    starts: Tensor
    longest: int
    # True if a token sees none of those that follow it.
    causal: bool = False
    # A token sees only those that are less than this far from it, on either side. 0 means all of them.
    window: int = 0


@dataclass(frozen=True)
class PackedHeads:
    """The heads of a layer that attends over packed sequences. A `cap` bounds scores through tanh."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cap: float = 0.0


@dataclass(frozen=True)
class Recurrence:
    """A step's sequences, for a layer with a state. All tensors are int64.

    A state is float32 rows in blocks. Its row `r` is at `block * block_stride + r % block_stride`,
    where `block` is entry `r // block_stride` of its table.

    A state never takes in a draft token, so a rejection has nothing to undo. Accepted drafts are replayed
    before the next step's tokens. A sequence's replays are the inputs from `tokens + sequence * spare` on.
    A sequence without tokens has no replays either, and its state is left alone.
    """

    # [sequences + 1]: where each one's tokens begin among the step's.
    query_starts: Tensor
    # Each [sequences]: the position of a sequence's first token (at 0 it has no state yet), how many tokens
    # it replays, and how many of its last tokens are drafts.
    starts: Tensor
    replays: Tensor
    drafts: Tensor
    # [sequences, blocks]
    tables: Tensor
    tokens: int
    # No sequence has more tokens than this.
    longest_query: int
    spare: int
    # The convolution spans this many positions.
    taps: int
    block_stride: int

    @property
    def recent(self) -> int:
        """How many positions' inputs a layer keeps, for its convolution and for replays."""
        return self.taps - 1 + self.spare

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and how far it is from that sequence's first token in the step."""
        tokens = torch.arange(self.tokens, device=self.tables.device)
        owners = torch.searchsorted(self.query_starts[1:], tokens, right=True)
        return owners, tokens - self.query_starts[owners]

    def rows(self, first: int, count: int) -> Tensor:
        """Where each sequence's `count` rows from `first` lie in the cache, as [sequences, count]."""
        own = torch.arange(first, first + count, device=self.tables.device)
        blocks = self.tables.index_select(1, own // self.block_stride)
        return blocks * self.block_stride + own % self.block_stride

    def inputs(self) -> list[list[int]]:
        """The indices of each sequence's inputs, its replays first. This reads tensors on the host."""
        starts = self.query_starts.tolist()
        return [
            [*range(spare := self.tokens + i * self.spare, spare + replays), *range(starts[i], starts[i + 1])]
            for i, replays in enumerate(self.replays.tolist())
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution:
    """The weights that make a scan's operands from a recurrent layer's inputs. All are float32."""

    # [channels, taps], and [channels].
    taps: Tensor
    bias: Tensor | None = None
    # The first channels are this many heads of `key_dim`, which are scaled to unit length after the SiLU.
    unit_heads: int = 0
    # Each [heads]. A time step is `softplus(its input + step_bias)` within the bounds, and over it the state
    # decays by `exp(-step * exp(log_decay))`.
    log_decay: Tensor
    step_bias: Tensor
    least_step: float = 0.0
    most_step: float = math.inf


@dataclass(frozen=True, eq=False)
class GatedNorm:
    """The RMS norm of each group of `size` numbers that a scan has read, and a gate by `silu(z)`."""

    # It covers one group, or all of them.
    weight: Tensor
    eps: float
    size: int
    # True if the gate comes before the norm, and otherwise it comes after.
    gate_first: bool
    # For ranks that share a group: maps this rank's means of squares, [tokens, groups], to the group's.
    across_ranks: Callable[[Tensor], Tensor] | None = None


# The cosines and sines of a step's rotary angles, each float32 [tokens, pairs]. The pairs are the two halves
# of a head's first `2 * pairs` numbers.
Rotation = tuple[Tensor, Tensor]
# "gelu" is the approximation by tanh, and "exact_gelu" is the one by erf, which transformers calls "gelu".
Nonlinearity = Literal["silu", "gelu", "exact_gelu", "relu"]
# A pair is the alpha and the limit of gpt-oss's clamped SwiGLU: with both halves at most the limit, and `up`
# at least its negative, that is `gate * sigmoid(alpha * gate) * (up + 1)`.
Activation = Nonlinearity | tuple[float, float]
# The biases of the experts' two products: [experts, 2 * inner] and [experts, hidden].
ExpertBiases = tuple[Tensor, Tensor]
# fp8 is e4m3, and fp4 is e2m1. An int8 is signed, and an int4 is not.
Encoding = Literal["fp8", "int8", "int4", "fp4"]


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized [outputs, inputs] matrix. In a stack of experts, each tensor has one more axis in front.

    A weight is `(code - zero) * scale * row_scale`, with the zero and scale of its row and group of columns.
    All tensors are contiguous, and all codes and scales are finite.
    """

    encoding: Encoding
    # [outputs, inputs] in any type of one byte. With 4 bits it is uint8 [outputs, inputs / 2], and an even
    # column is the low half of its byte.
    codes: Tensor
    # [outputs, groups] in float32, float16, bfloat16 or float8_e4m3fn. A uint8 stands for 2 ** (it - 127).
    scales: Tensor
    # How many columns share a scale. The last group may be short. Multiples of 16, and whole rows, are fast.
    group: int
    # [outputs, groups], uint8 for int4 and int8 for int8. Without them int4's zero is 8, and int8's is 0.
    zeros: Tensor | None = None
    # float32 [outputs]: NVFP4's global scale. Each part of a fused matrix has its own.
    row_scales: Tensor | None = None
    # int32 [inputs]: the input that each column multiplies. GPTQ's `desc_act` scatters a group's inputs, and
    # this lets the columns be stored sorted by group.
    order: Tensor | None = None
    # int32 [inputs]: each column's group, in place of `column // group`. It is slower than `order`, and is
    # for a rank that holds uneven parts of all the groups.
    column_groups: Tensor | None = None

    @property
    def per_byte(self) -> int:
        return 2 if self.encoding in ("int4", "fp4") else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.per_byte)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)

    def __getitem__(self, expert: int) -> "Quantized":
        return self.map(lambda tensor: tensor[expert])


Matrix = Tensor | Quantized
_Weight = TypeVar("_Weight", Tensor, Quantized, contravariant=True)


# The numbers in one entry of an adapter's table.
LORA_FIELDS = 5


@dataclass(frozen=True)
class AdapterBatch:
    """The LoRA adapters that a step's tokens use. A slot that no token uses may hold anything.

    A slot begins with a table of `entries`, one for each segment of a linear layer's outputs. An entry has
    the segment's first output, its width, the adapter's rank there (0 for none), and where A and B begin in
    the slot's `weights`, at multiples of 16. A is [rank, inputs], and B is [rank, width] and already scaled.
    """

    # int64 [tokens]: each token's slot, counted from 1, or 0 for none.
    slots: Tensor
    # The same memory, with a row for each slot: in the model's dtype, and as int64.
    weights: Tensor
    tables: Tensor
    entries: int
    # No entry's rank is higher.
    rank: int


@dataclass(frozen=True)
class Site:
    """A linear layer as adapters see it. Its segments have these `widths`, and entries from `entry` on."""

    entry: int
    inputs: int
    outputs: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms of each head, which come before the rotation."""

    # [2, head_dim]: the weights for queries and for keys. A layer that writes no keys has only the first row.
    weights: Tensor
    eps: float
    # True if the values are normed too. Their norm has no weight.
    values: bool


@dataclass(frozen=True)
class Draws:
    """How each row of some logits is sampled."""

    # float64 [rows, 4]: the temperature, which is 0 for greedy, min-p, top-k and top-p. They apply in that
    # order. Top-k is at most the vocabulary's size. Of equal logits, the lower token ranks first.
    params: Tensor
    # int64 [rows]: what seeds each row's noise.
    keys: Tensor
    # Whether top-k or top-p cuts any row.
    cut: bool


def race_side(vocab: int) -> int:
    """Sampling first picks one of this many runs of the vocabulary, and then one of its as many tokens."""
    return math.isqrt(vocab - 1) + 1


class Sample(Protocol):
    def __call__(self, logits: Tensor, draws: Draws | None) -> Tensor:
        """Returns int64 [2, rows]: a token for each row, and whether that row is sound. None is all greedy.

        A row is not sound if it has a NaN or no finite maximum. Its token is then any valid one.
        """


class Routing(NamedTuple):
    """How a router's logits become each token's choice of experts. By default the scores are a softmax."""

    top_k: int
    # True if the shares of the chosen experts are scaled to sum to 1.
    normalized: bool
    # The first expert that this rank holds. Choices are counted from it.
    first: int = 0
    # The shares are then multiplied by their experts' entries in `scales`, and by `scale`.
    scales: Tensor | None = None
    scale: float = 1.0
    # float32 [experts]. With it the scores are sigmoids, and it is added to them for the choice alone.
    correction: Tensor | None = None
    # With a correction, the experts may form equal groups, and a token chooses within its `top_groups` best.
    # A group's score is the sum of its two highest.
    groups: int = 1
    top_groups: int = 1


class Choices(NamedTuple):
    """Each token's experts, which all differ, in any order. One that this rank lacks adds nothing."""

    # int32 and float32 [tokens, top_k]
    experts: Tensor
    shares: Tensor
    # How many tokens an expert gets on average. It changes no result, and only sizes a kernel's tiles.
    per_expert: float


class SharedExpert(NamedTuple):
    """The `result` of an MLP that every token passes. It counts by the sigmoid of `gate`, if there is one."""

    # [tokens, hidden] and [tokens, 1]
    result: Tensor
    gate: Tensor | None = None


class Product(Protocol[_Weight]):
    def __call__(self, x: Tensor, weight: _Weight, bias: Tensor | None = None) -> Tensor:
        """Multiplies [tokens, inputs] by the transpose of [outputs, inputs], giving [tokens, outputs]."""


class AddNorm(Protocol):
    def __call__(
        self, residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns `residual + scale * update` and its RMS norm, each [tokens, hidden]."""


class AddLayerNorm(Protocol):
    def __call__(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns `residual + update` and its LayerNorm, each [tokens, hidden]."""


class RopeWrite(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        rotation: Rotation | None,
        norms: HeadNorms | None,
        keys: Tensor,
        values: Tensor,
        rows: Tensor | None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        """Rotates q and k, stores k and v in `rows`, and returns q as [tokens, heads, head_dim].

        Without `rows`, `qkv` holds queries alone.
        """


class Attend(Protocol):
    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        cap: float,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the cache, in the shape of `queries`. A `cap` bounds scores through tanh.

        `sinks` is float32 [heads]: one more score in each head's softmax, whose value is zero.
        """


class AttendPacked(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        """Norms and rotates the heads as `RopeWrite` does, and attends within each sequence.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and the result is [tokens, heads * head_dim].
        `biases` is float32 [heads, 2 * reach + 1]. Query `i` adds the entry `reach + j - i`, or the nearest
        one that there is, to its score for key `j`, after any cap.
        """


class Experts(Protocol):
    def __call__(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        choices: Choices,
        activation: Activation,
        biases: ExpertBiases | None = None,
        shared: SharedExpert | None = None,
    ) -> Tensor:
        """The sum of each token's chosen gated MLPs, weighted by their shares, and of the `shared` one.

        The weights are [experts, 2 * inner, hidden] and [experts, hidden, inner].
        """


class Convolve(Protocol):
    def __call__(
        self,
        entered: Tensor,
        rates_and_steps: Tensor | None,
        layer: Convolution,
        states: Tensor,
        first_row: int,
    ) -> tuple[Tensor, Tensor]:
        """Returns a scan's `qkv` and `gates`, and stores the inputs that the next step will need.

        A row of `entered` begins with the channels. `rates_and_steps` is [tokens, 2 * heads]: the logits of
        DeltaNet's learning rates, and the inputs of its time steps. Without it the steps' inputs follow the
        channels, and a step is its own rate, as in Mamba-2. A sequence's recent inputs begin at its
        `first_row`. Each position has its channels and then its gates' inputs, padded to whole rows.
        """


class DeltaRule(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        gates: Tensor,
        states: Tensor,
        first_row: int,
        key_heads: int,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Runs the gated delta rule over a step, and returns [tokens, heads, value_dim].

        `qkv` is [inputs, 2 * key_heads * key_dim + heads * value_dim], with keys of unit length. `gates` is
        float32 [inputs, 2, heads]: the logarithm of each head's decay, and its learning rate. `states` is
        [rows, key_dim]. Each head has `value_dim` rows, and those of the first head begin at a sequence's
        `first_row`. `skip` is float32 [heads]: the share of a token's own value that is added to its result.
        """


class AddLora(Protocol):
    def __call__(self, out: Tensor, x: Tensor, site: Site) -> None:
        """Adds each token's `x @ A.T @ B` to `out`. An int64 `x` of token ids stands for one-hot rows."""


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation.

    Only `REFERENCE` names them all. A back end is `replace(REFERENCE, ...)` with the operations that it has,
    so a new operation needs only a field here and its reference, and then runs everywhere.
    """

    linear: Product[Tensor]
    quantized_linear: Product[Quantized]
    add_norm: AddNorm
    # The RMS norm along the last axis, given its weight and epsilon. Any norm's weight may be float32.
    norm: Callable[[Tensor, Tensor, float], Tensor]
    add_layer_norm: AddLayerNorm
    # LayerNorm along the last axis, given its weight, its bias in the same type, and epsilon.
    layer_norm: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    # Applies the function to each number of [tokens, inner]. It may overwrite its input, and return that.
    activate: Callable[[Tensor, Nonlinearity], Tensor]
    # Maps [tokens, 2 * inner] to [tokens, inner]: the activation of the first half, times the second.
    gate: Callable[[Tensor, Activation], Tensor]
    rope_write: RopeWrite
    # Chooses each token's experts by its row of [tokens, experts] logits.
    route: Callable[[Tensor, Routing], Choices]
    experts: Experts
    # Takes what a scan has read, [tokens, inner], and a tensor whose last `inner` columns are z.
    gated_norm: Callable[[Tensor, Tensor, GatedNorm], Tensor]
    # These are called once in a step, and the layers share the function that they return.
    attention: Callable[[Paging], Attend]
    packed_attention: Callable[[Packing], AttendPacked]
    convolution: Callable[[Recurrence], Convolve]
    delta_rule: Callable[[Recurrence], DeltaRule]
    # Mamba-2's recurrence, over the delta rule's operands: C and B are the queries and keys, and the time
    # step is the learning rate. It adds whole values, takes keys of any length, and scales no query.
    selective_scan: Callable[[Recurrence], DeltaRule]
    lora: Callable[[AdapterBatch], AddLora]
    sample: Sample
