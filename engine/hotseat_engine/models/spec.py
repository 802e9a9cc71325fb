"""A decoder as plain numbers, and where each of its tensors lies in the arena."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec

DType = Literal["bfloat16", "float16", "float32"]
ITEM_SIZE: dict[str, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
_ALIGNMENT = 256


class Rope(msgspec.Struct, frozen=True):
    """Rotary embedding: the angle per position of each pair of a head, and a factor on cos and sin."""

    frequencies: list[float]
    scale: float = 1.0


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    dtype: DType
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    # None: the model has no position embedding.
    rope: Rope | None
    tied_embeddings: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    embedding_name: str = "model.embed_tokens.weight"
    # The checkpoint's names for the MLP: gate and up (apart, or as one tensor), and down.
    gate_up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_name: str = "mlp.down_proj"

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * ITEM_SIZE[self.dtype]


Shape = tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """One tensor of the weight image: its `sources` in the checkpoint, joined along the first axis."""

    name: str
    shape: Shape
    dtype: DType
    offset: int
    # Empty for a constant that is computed.
    sources: dict[str, Shape]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]


@dataclass(frozen=True)
class Layout:
    slots: list[Slot]
    size: int


def layout(spec: ModelSpec) -> Layout:
    """The weight image, which is also the start of the arena."""
    slots: list[Slot] = []
    offset = 0

    def place(name: str, shape: Shape, dtype: DType, sources: dict[str, Shape]) -> None:
        nonlocal offset
        slots.append(Slot(name, shape, dtype, offset, sources))
        offset += -(-slots[-1].size // _ALIGNMENT) * _ALIGNMENT

    for name, sources in _weights(spec):
        shapes = list(sources.values())
        place(name, (sum(shape[0] for shape in shapes), *shapes[0][1:]), spec.dtype, sources)
    if spec.rope is not None:
        place("rope.frequencies", (spec.head_dim // 2,), "float32", {})
    return Layout(slots, offset)


def _weights(spec: ModelSpec) -> Iterator[tuple[str, dict[str, Shape]]]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    gate_up = dict.fromkeys(spec.gate_up_names, 2 * inner // len(spec.gate_up_names))
    linears = (
        ("qkv", qkv, hidden, spec.attention_bias),
        ("out", {"self_attn.o_proj": hidden}, q, spec.attention_bias),
        ("gate_up", gate_up, hidden, spec.mlp_bias),
        ("down", {spec.down_name: hidden}, inner, spec.mlp_bias),
    )
    yield "embedding.weight", {spec.embedding_name: (spec.vocab_size, hidden)}
    for layer in range(spec.layers):
        ours, theirs = f"layers.{layer}", f"model.layers.{layer}"
        yield f"{ours}.attention_norm.weight", {f"{theirs}.input_layernorm.weight": (hidden,)}
        yield f"{ours}.mlp_norm.weight", {f"{theirs}.post_attention_layernorm.weight": (hidden,)}
        for name, parts, columns, bias in linears:
            yield f"{ours}.{name}.weight", {f"{theirs}.{p}.weight": (n, columns) for p, n in parts.items()}
            if bias:
                yield f"{ours}.{name}.bias", {f"{theirs}.{p}.bias": (n,) for p, n in parts.items()}
    yield "norm.weight", {"model.norm.weight": (hidden,)}
    if not spec.tied_embeddings:
        yield "head.weight", {"lm_head.weight": (spec.vocab_size, hidden)}
