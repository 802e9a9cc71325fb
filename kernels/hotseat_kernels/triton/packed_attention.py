"""Attention over packed sequences, which reads the heads where the product left them."""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.attention import HeadNorms, PackedHeads, Packing, Rotation
from hotseat_kernels.reference.packed_attention import split_heads
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.rope_write import rope_write
from hotseat_kernels.triton.softmax import LOG2_E, nothing_yet, scan


@triton.jit
def _packed(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    scale: tl.float32,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one head and one tile of a sequence's queries. The last tiles go first."""
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    first_token = tl.load(starts + sequence)
    length = (tl.load(starts + sequence + 1) - first_token).to(tl.int32)
    if first < length:
        own, dims = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, WIDTH)[None, :]
        real = (own < length) & (dims < DIM)
        q = tl.load(queries + (first_token + own) * QUERY_ROW + head * DIM + dims, real, 0.0)
        offset = first_token * KEY_ROW + head // GROUP * DIM
        keys, values = keys + offset, values + offset
        # A query sees this many positions after its own.
        ahead = 0 if CAUSAL else WINDOW - 1 if WINDOW else length
        position = tl.minimum(own, length - 1)
        last, stop = tl.minimum(position + ahead, length - 1), tl.minimum(first + QUERIES + ahead, length)
        if biases is not None:
            biases += head * (2 * REACH + 1) + REACH
        so_far = nothing_yet(q)
        # Masks are needed from the edge on. Without a window, all the queries see all that lies before it.
        if WINDOW:
            edge = tl.maximum(first + 1 - WINDOW, 0)
        else:
            edge = (first if CAUSAL else length) // KEYS * KEYS
            so_far = scan(
                so_far, q, position, last, keys, values, None, 0, edge, scale,
                CAP, 0, KEY_ROW, DIM, 0, 0, KEYS, False, biases, REACH,
            )  # fmt: skip
        weighted, top, mass = scan(
            so_far, q, position, last, keys, values, None, edge, stop, scale,
            CAP, WINDOW, KEY_ROW, DIM, 0, 0, KEYS, True, biases, REACH,
        )  # fmt: skip
        if sinks is not None:
            mass += tl.exp2(tl.load(sinks + head) * LOG2_E - top)
        tl.store(out + ((first_token + own) * HEADS + head) * DIM + dims, weighted / mass[:, None], real)


class PackedAttention:
    def __init__(self, packing: Packing) -> None:
        self._packing = packing

    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        packing, width = self._packing, tiles.padded(heads.head_dim)
        queries, keys, values = split_heads(qkv, heads, rotation, norms, rope_write)
        out, tile = qkv.new_empty(len(qkv), heads.heads * heads.head_dim), tiles.packed(width, qkv.dtype)
        reach = 0 if biases is None else biases.shape[1] // 2
        _packed[((len(packing.starts) - 1) * heads.heads, triton.cdiv(packing.longest, tile.rows))](
            queries, keys, values, sinks, biases, out, packing.starts, heads.scale * LOG2_E.value,
            heads.cap * LOG2_E.value, packing.causal, packing.window, reach, heads.heads,
            heads.heads // heads.kv_heads, heads.head_dim, width, queries.stride(0), keys.stride(0),
            tile.rows, tile.columns,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=tiles.prefill_registers(width),
        )  # fmt: skip
        return out
