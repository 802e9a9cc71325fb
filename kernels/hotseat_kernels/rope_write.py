"""The rotary embedding and the KV write: a program for each token and run of its q, k and v heads."""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Rotation

_RUN = 16


@triton.jit
def _rope_write(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * RUN + tl.arange(0, RUN)[:, None]
    pair = tl.arange(0, WIDTH)[None, :]
    real = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    # A head's first half pairs with its second.
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    x = tl.load(source, real, 0.0).to(tl.float32)
    y = tl.load(source + HALF, real, 0.0).to(tl.float32)
    if cosines is not None:
        cos = tl.load(cosines + token * HALF + pair, pair < HALF, 0.0)
        sin = tl.load(sines + token * HALF + pair, pair < HALF, 0.0)
        x, y = tl.where(is_value, x, x * cos - y * sin), tl.where(is_value, y, y * cos + x * sin)

    cached = tl.load(rows + token) * KV_HEADS + head - HEADS
    _store(queries, token * HEADS + head, pair, x, y, real & is_query, HALF)
    _store(keys, cached, pair, x, y, real & ~is_query & ~is_value, HALF)
    _store(values, cached - KV_HEADS, pair, x, y, real & is_value, HALF)


@triton.jit
def _store(
    out: tl.tensor,
    head: tl.tensor,
    pair: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    target = out + head * 2 * HALF + pair
    tl.store(target, x, mask)
    tl.store(target + HALF, y, mask)


def rope_write(qkv: Tensor, rotation: Rotation | None, keys: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    _, kv_heads, head_dim = keys.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    heads, half = all_heads - 2 * kv_heads, head_dim // 2
    queries = qkv.new_empty(tokens, heads, head_dim)
    cosines, sines = rotation or (None, None)
    _rope_write[(tokens, triton.cdiv(all_heads, _RUN))](
        qkv,
        cosines,
        sines,
        rows,
        queries,
        keys,
        values,
        heads,
        kv_heads,
        half,
        triton.next_power_of_2(half),
        _RUN,
    )
    return queries
